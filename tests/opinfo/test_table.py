import pytest
import torch

from tests.opinfo import table


def test_no_core_op_falls_back():
    core = [op for op in table.aten_overloads() if torch.Tag.core in op.tags]
    assert len(core) > 150
    assert [op for op in core if table.route_of(op) == table.FALLBACK] == []


def test_at_least_450_ops_are_lowered_or_decomposed():
    names = table.names_by_route()
    assert len(names[table.LOWERED]) + len(names[table.DECOMPOSED]) >= 450


def test_the_document_is_current():
    written = table.PATH.read_text()
    if table.RELEASE not in written:
        pytest.skip("each release of PyTorch has its own ops")
    assert written == table.document(), "run python -m tests.opinfo.table"
