"""The template language against Jinja2, and its limits."""

import random
import re

import pytest
from support.chat_probe import Refused
from support.chats import jinja2_render

pytestmark = pytest.mark.filterwarnings("ignore::SyntaxWarning")

VARIABLES = {
    "text": '  Héllo, wörld\'s <b>\n\n2nd "line"\t🙂 ',
    "words": ["pear", "Apple", "fig", "apple", ""],
    "numbers": [3, -1, 2.5, 0, 1e21, 1e-7],
    "record": {"b": 1, "a": [None, True], "é": {"x": "y"}},
    "people": [{"name": "b", "age": 3}, {"name": "A", "age": 1, "pet": {"kind": "cat"}}],
}

# For each type, ways to get a value of it. A capital letter stands for another expression.
FORMS = {
    "S": [
        *["text", "''", "' '", "'a,b'", "'l'", "'\\n'", '"it\'s"', "'\\u00e9'", "words[1]", "record['é'].x"],
        *["(S + S)", "(S ~ A)", "(S * 2)", "(S)[I:]", "(S)[:I]", "(S)[::-1]", "(S if B else S)", "(S or S)"],
        *["(S).strip()", "(S).lstrip(S)", "(S).rstrip(S)", "(S).replace(S, S)", "(S).replace(S, S, I)"],
        *["(S).upper()", "(S).title()", "(S).capitalize()", "(S).removeprefix(S)", "(S).join(W)"],
        *["(S|trim)", "(S|lower)", "(S|title)", "(S|indent(2))", "(S|indent(1, true, true))", "(S|reverse)"],
        *[
            "(A|string)",
            "(A|tojson)",
            "(A|tojson(indent=2))",
            "(A|tojson(sort_keys=true, ensure_ascii=true))",
        ],
        *[
            "(L|join(S))",
            "('%s-%d' % (S, I))",
            "'{}{x}'.format(A, x=A)",
            "(absent|default(S))",
            "(S|d(S, true))",
        ],
    ],
    "I": [
        *["0", "1", "2", "7", "(-1)", "(-3)", "people[0].age", "(I + I)", "(I - I)", "(I * I)", "(I // I)"],
        *["(I % I)", "(I ** 2)", "(S|length)", "(L|length)", "(S|int)", "(F|int)", "(I|abs)", "(S).find(S)"],
        *["(S).count(S)", "(S).rfind(S)", "([I, I]|max)", "([I, I]|sum)", "(W).count(S)"],
    ],
    "F": [
        "0.5",
        "2.0",
        "1e3",
        "(I / I)",
        "(F + I)",
        "(F * F)",
        "(F // 2)",
        "(F % 2)",
        "(F|round)",
        "(I|float)",
    ],
    "B": [
        *["true", "False", "(not A)", "(B and B)", "(B or B)", "(A == A)", "(A != A)", "(I < F)", "(S >= S)"],
        *[
            "(I < I <= I)",
            "(S in S)",
            "(A in L)",
            "(S not in record)",
            "(S).startswith((S, S))",
            "(S).endswith(S)",
        ],
        *["(A is string)", "(A is not none)", "(A is mapping)", "(A is iterable)", "(A is sequence)"],
        *["(A is number)", "(A is true)", "(I is odd)", "(I is divisibleby 3)", "(record[S] is defined)"],
    ],
    "W": [
        *[
            "words",
            "[]",
            "[S, S]",
            "(S).split()",
            "(S).split(',')",
            "(S).split(none, 1)",
            "(S).rsplit('l', 1)",
        ],
        *["(S).splitlines()", "(S|list)", "(W + W)", "(W|sort)", "(W|sort(reverse=true))", "(W|unique|list)"],
        *["(W|map('upper')|list)", "(W|select|list)", "(W|reject('eq', S)|list)", "(record.keys()|list)"],
        "(people|map(attribute='pet.kind', default=S)|list)",
    ],
    "L": [
        *["W", "numbers", "[A, A]", "(L)[I:I]", "(L)[::-2]", "(L|reverse|list)", "(range(I)|list)"],
        *["(record|dictsort)", "(record|items|list)", "(people|selectattr('age', '>', I)|list)"],
        "(people|sort(attribute='name'))",
    ],
    "A": ["S", "I", "F", "B", "L", "none", "record", "{S: A}", "(A, A)", "record.get(S)", "dict(k=A)"],
}

BLOCKS = [
    "{{ A }}",
    "{# note #}",
    "{% if B %}T{% elif B %}T{% else %}T{% endif %}",
    "{% for x in L %}{{ x }}{{ loop.index }}{{ loop.last }}T{% else %}T{% endfor %}",
    "{% for x in W if x != S %}{{ loop.previtem }}{{ loop.revindex0 }}{{ loop.nextitem }}{% endfor %}",
    "{% for x in L %}{% if B %}{% break %}{% elif B %}{% continue %}{% endif %}T{% endfor %}",
    "{% for key, x in record.items() %}{% set y = key %}T{% endfor %}{{ y }}",
    "{% set y = A %}{{ y }}",
    "{% set y %}T{% endset %}{{ y|length }}",
    "{% set n = namespace(sum='') %}{% for x in W %}{% set n.sum = n.sum + x %}{% endfor %}{{ n.sum }}",
    "{% macro m(p, q=A) %}{{ p }}{{ q }}{% endmacro %}{{ m(A) }}{{ m(q=A, p=A) }}",
    "{% filter upper %}T{% endfilter %}",
    "{% raw %}{{ x }}{% endraw %}",
]


def random_expression(rng: random.Random, kind: str, depth: int) -> str:
    form = rng.choice(FORMS[kind])
    if depth <= 0:
        form = rng.choice(FORMS[kind][:3])
    return fill(rng, form, depth - 1)


def fill(rng: random.Random, form: str, depth: int) -> str:
    def part(match: re.Match) -> str:
        return random_block(rng, depth) if match[0] == "T" else random_expression(rng, match[0], depth)

    return re.sub(r"\b[SIFBWLAT]\b", part, form)


def random_block(rng: random.Random, depth: int) -> str:
    """Text and tags, with every kind of white space control around the tags."""
    space = ["", "", " ", "\n", "\n  ", "a", " \n\n\t", "\r\n"]
    if depth <= 0:
        return rng.choice(space)
    form = re.sub(
        r"\{[%#]", lambda m: rng.choice(space) + m[0] + rng.choice(["", "", "-", "+"]), rng.choice(BLOCKS)
    )
    form = re.sub(r"[%#}]\}", lambda m: rng.choice(["", "", "-"]) + m[0] + rng.choice(space), form)
    return fill(rng, re.sub(r"(?<=a)T", " T", form), depth - 1)


def assert_same(chat_probe, source: str) -> bool:
    """Returns whether Jinja2 gave a text."""
    try:
        expected = jinja2_render(source, kwargs=VARIABLES)
    except (ArithmeticError, TypeError, ValueError):
        with pytest.raises(Refused):
            chat_probe.render(source, kwargs=VARIABLES)
        return False
    assert chat_probe.render(source, kwargs=VARIABLES) == expected, source
    return True


def test_random_expressions_give_what_jinja2_gives(chat_probe):
    rng = random.Random(1)
    sources = ("{{ " + random_expression(rng, rng.choice("SSSIFBWL"), 3) + " }}" for _ in range(2000))
    assert sum(assert_same(chat_probe, source) for source in sources) > 1800


def test_random_blocks_give_what_jinja2_gives(chat_probe):
    rng = random.Random(2)
    sources = (random_block(rng, 3) + "{{ y }}" + random_block(rng, 2) for _ in range(400))
    assert sum(assert_same(chat_probe, source) for source in sources) > 360


def test_damaged_templates_are_refused_or_rendered_but_never_crash(chat_probe):
    rng = random.Random(3)
    refused = 0
    for _ in range(1000):
        source = random_block(rng, 3)
        at = rng.randrange(len(source))
        source = (
            source[:at] + rng.choice(["", "(", "'", "%}", "|", ".", "-"]) + source[at + rng.randrange(9) :]
        )
        try:
            chat_probe.render(source, kwargs=VARIABLES)
        except Refused:
            refused += 1
    assert 300 < refused < 1000


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a\n{% if x %}b", "line 2: .* no 'endif'"),
        ("a\n\n{% include 'other' %}", "line 3: .*'include' is not supported"),
        ("{% import 'other' as o %}", "'import' is not supported"),
        ("{% extends 'other' %}", "'extends' is not supported"),
        ("{{ '{0.__class__}'.format(text) }}", "does not support it"),
        ("{{ 1|wordwrap }}", "'wordwrap' is not supported"),
        ("\n{{ absent.field }}", "line 2: 'absent' is undefined"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ ''.__class__.__mro__ }}", "undefined"),
        ("{{ words.append(1) }}", "'append' is undefined"),
        ("chatml", "no Jinja tag"),
    ],
)
def test_a_fault_is_named(chat_probe, source, message):
    with pytest.raises(Refused, match=message):
        chat_probe.render(source, kwargs=VARIABLES)


DOUBLING = "{% set n = namespace(x=START) %}{% for i in range(99) %}{% set n.x = STEP %}{% endfor %}"
LIMITS = {
    "the work": "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
    "a text grows": DOUBLING.replace("START", "'x'").replace("STEP", "n.x + n.x"),
    "the values pass": "{{ [1] * 10 ** 15 }}",
    "recursion": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "range": "{{ range(10 ** 9)|length }}",
    "nested deeper": DOUBLING.replace("START", "0").replace("STEP", "[[[[n.x]]]]") + "{{ n.x }}",
    "lists and dicts": "{% set n = namespace(a=0, b=0) %}{% for i in range(99999) %}{% set n.a = [n.a] %}"
    "{% set n.b = [n.b, 0] %}{% endfor %}{{ n.a < n.b }}",
    "a call": "{{ 'a'|map(" + "'map'," * 150_000 + ") }}",
    "line 2: the work": "\n{{ ('a' * 1000 * 10000).rfind('a' * 1000 * 1000 ~ 'b') }}",
    "line 1": "{{ " + "(" * 50000 + "1" + ")" * 50000 + " }}",
    "size": "{{ 1 }}" + " " * 2**20,
}


@pytest.mark.parametrize("cause", LIMITS)
def test_work_past_a_limit_is_refused(chat_probe, cause):
    with pytest.raises(Refused, match=f"{cause}.* limit"):
        chat_probe.render(LIMITS[cause])
