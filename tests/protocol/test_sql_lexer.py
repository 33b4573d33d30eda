import pytest

from quorlite.protocol.sql_lexer import split_statements


@pytest.mark.parametrize(
    "statements",
    [
        [],
        ["a;", "b-1/2"],
        ["a ';''' \";\" `;` [;] /*;*/ --;\n;", "b;"],
        ["a '; b"],
        ["CREATE TRIGGER t BEGIN a; b; END;", "c /* d;"],
    ],
)
def test_a_script_is_split_outside_quotes_and_comments(statements):
    script = "\ufeff" + "".join(f" ;; -- a;\n/* b; */{statement}" for statement in statements)
    assert list(split_statements(script)) == statements
