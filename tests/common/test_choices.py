"""A stored choice keeps its meaning."""

import pytest

from anystep import binding
from common.choices import SUPPLIED, Table, bound, choose, parameters_of, parse
from common.errors import UserError
from configs import base

TABLES = [*binding.tables(base.tim()).items(), *binding.tables(base.bridge(method="sdb")).items()]


def test_every_built_in_default_is_written_out():
    for field, table in TABLES:
        for name in table.built_in:
            parameters = parameters_of(table[name]).values()
            defaults = {x.name: x.default for x in parameters if x.default is not x.empty and x.name not in SUPPLIED}
            text = bound(table, name, field)
            assert parse(text, field) == (name, (), defaults) and bound(table, text, field) == text


def test_a_bound_choice_outlives_a_change_of_default():
    stored = bound({"f": lambda a, b=2, *, c="it's", d=(1, 2): None}, "f(1)", "field")
    assert choose({"f": lambda b=5, a=0, *, c="", d=(): (a, b, c, d)}, stored, "field") == (1, 2, "it's", (1, 2))


def test_a_default_that_is_no_literal_stays_in_the_code():
    table = {"f": lambda a=1, round_by=round, top=float("inf"), **more: (round_by(a), top, more)}
    assert bound(table, "f(x=3)", "field") == "f(a=1, x=3)"
    assert choose(table, "f(a=1, x=3)", "field") == (1, float("inf"), {"x": 3})


def test_a_built_in_entry_cannot_be_replaced():
    with pytest.raises(UserError, match="built in"):
        Table({"f": abs})["f"] = round
    with pytest.raises(UserError, match="built in"):
        Table({"f": abs}).update(f=round)


def test_a_table_knows_who_added_an_entry_in_any_way():
    table = Table({})
    table |= {"a": abs}
    table.update(b=abs)
    table.setdefault("c", abs)
    assert table.plugins == dict.fromkeys("abc", __name__)


@pytest.mark.parametrize(("text", "words"), [("f('8')", "type int"), ("f(1, 1e999)", "finite"), ("g(1, 2)", "tuple")])
def test_arguments_that_could_not_be_stored_are_refused(text, words):
    def f(width: "int" = 1, scale=1.0):
        pass

    with pytest.raises(UserError, match=words):
        bound({"f": f, "g": lambda *widths: None}, text, "field")
