import gp
from fastapi import FastAPI
from pydantic import BaseModel

app = FastAPI()
regressors = gp.load_regressors()


class Rows(BaseModel):
    x: list[list[float]]


class Estimates(BaseModel):
    y: list[list[float]]


@app.post("/predict")
async def predict(rows: Rows) -> Estimates:
    return Estimates(y=gp.predict(regressors, rows.x).tolist())
