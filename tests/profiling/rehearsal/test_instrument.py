"""Outside a rehearsal, code with hooks does exactly what it did without."""

import ast

from hypothesis import given, settings
from hypothesis import strategies as st

from dsource.profiling.rehearsal.instrument import HOOKS, HookAdder, compile_with_hooks

numbers = st.sampled_from(["i", "n", "2", "3", "len(seen)", "see(i)"])
conditions = st.recursive(
    st.one_of(
        st.builds("{} % 3 {} 1".format, numbers, st.sampled_from(["==", "!="])),
        st.sampled_from(["due", "not due", "is_due(i)", "not is_due(n)"]),
        st.builds("{}{} % 2".format, st.sampled_from(["", "not "]), numbers),
        st.builds("{} {} {}".format, numbers, st.sampled_from(["<", "<=", ">", ">=", "==", "!="]), numbers),
    ),
    lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from(["and", "or"]), inner),
    max_leaves=3,
)
simple = st.sampled_from(
    [
        "see(i)",
        "n += 1",
        "due = see(i) % 2 == 0",
        "due = n and is_due(i)",
        "n = see(n + 1) if see(i) % 2 == 0 else see(n)",
        "see(next(source, None))",
        "see([see(k) for k in range(i % 3)])",
        "see(sum(see(k) for k in (1, 2)))",
        "break",
        "continue",
        "return n",
    ]
)


def indented(lines):
    return "\n".join("    " + line for text in lines for line in text.split("\n"))


def compound(inner):
    body = st.lists(inner, min_size=1, max_size=3).map(indented)
    return st.one_of(
        st.builds("if {}:\n{}".format, conditions, body),
        st.builds("if {}:\n{}\nelse:\n{}".format, conditions, body, body),
        st.builds("for i in range(4):\n{}\nelse:\n    see('else')".format, body),
        st.builds("while see(len(seen)) < 40 and {}:\n{}".format, conditions, body),
    )


def trace_of(code):
    seen = []
    namespace = {"seen": seen, "see": lambda value: seen.append(value) or value, "source": iter(range(5))}
    exec(code, namespace)
    return namespace["run"](), seen


@settings(max_examples=200)
@given(st.lists(st.recursive(simple, compound, max_leaves=6), min_size=1, max_size=4))
def test_any_loop_does_the_same(statements):
    source = "def is_due(k):\n    return see(k) % 3 == 0\n"
    source += "def run():\n" + indented(["n = due = 0", "for i in range(5):\n" + indented(statements), "return -n"])
    assert trace_of(compile_with_hooks(source, "t.py")) == trace_of(compile(source, "t.py", "exec"))


def test_code_that_a_compiler_reads_or_that_has_its_own_next_is_left_as_it_is():
    source = """
@numba.njit
def decorated():
    for row in rows: use(row)
def passed():
    for row in rows: use(row)
jit(passed)
def next(item):
    return item
next(3)
"""
    assert HOOKS not in ast.unparse(HookAdder("t.py").visit(ast.parse(source)))


def test_a_remainder_that_is_no_number_keeps_its_truth():
    source = "from datetime import timedelta\ndef on_the_hour(t):\n    return not t % timedelta(hours=1)\n"
    namespace = {}
    exec(compile_with_hooks(source + "found = on_the_hour(timedelta(hours=2))", "t.py"), namespace)
    assert namespace["found"] is True
