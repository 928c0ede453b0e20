import pytest

from fermsense.tables import import_tables
from fermsense.tables.spec import Import, SourceSpec
from tests.tables.helpers import write_file


@pytest.fixture
def import_file(tmp_path):
    """Import one file's text, or a workbook's {sheet: rows}, with options as on the command line."""

    def run_import(content, file_encoding="utf-8", **options):
        name = "export.xlsx" if isinstance(content, dict) else "export.csv"
        write_file(tmp_path, name, content, file_encoding)
        source_options = {key: options.pop(key) for key in list(options) if key in SourceSpec.model_fields}
        return import_tables(Import(files=[SourceSpec(path=name, **source_options)], **options), tmp_path)

    return run_import


@pytest.fixture
def import_files(tmp_path):
    """Import {path: content} with the options of a [data] section; by default, each file with no options."""

    def run_import(contents, targets=(), **data):
        for name, content in contents.items():
            write_file(tmp_path, name, content)
        data.setdefault("files", [{"path": name} for name in contents])
        return import_tables(Import.model_validate(data), tmp_path, targets)

    return run_import
