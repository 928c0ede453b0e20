"""The training methods, by the name that a recipe uses."""

from functools import partial

from fermsense.methods.base import TrainingMethod
from fermsense.methods.experts import neural_network, svr
from fermsense.methods.grey_gp import fit_grey_gp
from fermsense.methods.papers import SeagullProcessTrainer, fit_paper_method

METHODS: dict[str, TrainingMethod] = {
    "grey-gp": fit_grey_gp,
    "isoa-gpr": partial(fit_paper_method, trainer=SeagullProcessTrainer(), use_phases=True, select_inputs=True),
    "isoa-gpr-global": partial(fit_paper_method, trainer=SeagullProcessTrainer(), use_phases=False, select_inputs=True),
    "isoa-bp": partial(fit_paper_method, trainer=neural_network, use_phases=True, select_inputs=True),
    "ipso-svr": partial(fit_paper_method, trainer=svr, use_phases=False, select_inputs=False),
    "grey-svr": partial(fit_paper_method, trainer=svr, use_phases=True, select_inputs=False),
}
