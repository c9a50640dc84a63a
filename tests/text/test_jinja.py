"""The template language against jinja2."""

import contextlib
import random
import re
import unicodedata

import pytest
from jinja_reference import render
from text_drivers import drive

# Some templates hold escapes that Python lacks, on purpose.
pytestmark = pytest.mark.filterwarnings("ignore:.*invalid .*escape sequence")

MESSAGES = [
    {"role": "system", "content": " Be brief.\n"},
    {"role": "user", "content": "Größe 字 😀 \0 {{ x }}"},
    {"role": "assistant", "content": "<think>\nhm\n</think>\n\nYes", "tool_calls": [{"id": "c1"}]},
    {"role": "tool", "content": "42"},
]
VARIABLES = {
    "s": "  Héllo, wörld-x  ",
    "xs": [3, 1, 2],
    "d": {"b": 1, "A": [True, None, 0.1], "items": {"é": "<'\"\n\x01\x7f😀>"}, "e": {}},
    "nothing": None,
}

# Each line is one expression.
EXPRESSIONS = {
    "literals": r"""
        1, -2, 1.5, 1e3, 2.5e-7, 1e16, 123456789.125, 0.1 + 0.2, true, False, none
        'a\n\t\\\'\x41\u00e9\101\q' "b\"" '}}'
        [1, 'it\'s', "\"'", '\u200b\x00é', [], (), (1,), {}], {'a': {'b': 1}, 2: none,}
    """,
    "arithmetic": """
        1 + 2 * 3 - 4, (1 + 2) * 3, 7 / 2, 7 // 2, -7 // 2, -7 % 3, 7 % -3, 2 ** 10, 2 ** -1
        7.5 // 2, -7.5 % 2, true + true, -xs[0], +1, 2 ** 3 ** 2, -1 | abs, 1 - -1
        'a' + 'b', 'ab' * 2, 2 * [1], xs + [4], (1,) + (2,), 'a' * -1, 1 ~ 'a' ~ none ~ x ~ xs
    """,
    "comparison and logic": """
        1 < 2 <= 2, 1 < 2 > 3, 'a' < 'b', 'é' > 'z', [1, 2] < [1, 3], 1 == 1.0, 1 == true
        xs == [3, 1, 2], xs == (3, 1, 2), {'a': 1, 'b': 2} == {'b': 2, 'a': 1}, x == y, x == none
        (messages[1]['role'] == 'user') != (1 % 2 == 0), not 1 == 2, not not xs
        0 or 'a', 1 and 'b', [] and 1, x or none, false and x.y, true or x.y
        'll' in s, '' in s, 'z' not in s, 2 in xs, 'b' in d, 1 in x, not 'role' in messages[0]
        'y' if xs else 'n', 1 if 0 else 2 if 0 else 3, ('a' if 0) ~ '|'
    """,
    "access": """
        d.b, d['A'][2], d.A.0, d['items']['é'], xs[-1], s[3], s[-4], messages[0].role
        d.z, xs[9], nothing.a, nothing['a'], d[1], xs['a'], d.items is mapping, s.nope
        xs[1:], xs[:-1], xs[::-1], xs[5:], xs[-9:9], xs[2:0:-1], xs[::2], xs[:], xs[none:1]
        s[2:5], s[::-1], s[-3:], s[9:2:-2], s[4:2], ''[::-1], (1, 2)[1:]
    """,
    "string methods": r"""
        s.strip(), s.lstrip(), s.rstrip(), s.strip(' xH'), '\n\na\n'.lstrip('\n'), 'aé'.rstrip('é')
        s.split(), s.split(' '), s.split(none, 1), s.split('l', maxsplit=1), ''.split(',')
        messages[2].content.split('</think>')[0].rstrip('\n').split('<think>')[-1].lstrip('\n')
        s.startswith('  H'), s.endswith(('a', ' ')), 'a'.endswith('ba'), s.startswith('')
        s.upper(), s.lower(), s.title(), 'aB c'.capitalize(), "it's".title(), 'ß'.upper()
        s.replace('l', 'L'), s.replace('l', '', 2), 'aé'.replace('', '-'), ''.replace('', '-')
        s.find('w'), s.find('z'), s.count('l'), '-'.join(['a', 'b']), 'a\r\nb\n\nc\n'.splitlines()
        'abc'.removeprefix('a'), 'abc'.removesuffix('bc'), 'abc'.removesuffix('x')
    """,
    "format": """
        '%s' | format(d), '%s and %r' | format(s, s), '%(b)03d%%' | format(**d), 1 | format
        '%s' | format(x), '%s' | format(xs), '%s' | format((1, 2)), '%(a)s' | format(a=none)
        '%s' % d, '%s' % xs, '%d-%d' % (1, 2.9), '%(b)s' % d, 'a' % (), '%5.1f|%-4s|' % (0.25, 'é')
        '{} {}'.format(1, xs), '{1}{0}{1}'.format('a', 'b'), '<{i:d}>'.format(i=3), '{{}}'.format()
        '{!r:é^9}'.format('a'), '{:}'.format(true), '{:3}'.format(true), '{b}'.format(**d)
    """,
    "case": """
        'İﬁŉǆ'.upper(), 'İΣ ΟΔΟΣ. ΑΣ.Α Σ'.lower(), 'ﬁn ǆa ßΣ'.title(), 'ǆA' | capitalize
    """,
    "safe": """
        (s | safe | trim | upper | lower | capitalize | indent | reverse) + '<'
        [(s | safe)[1:] + '<', (s | safe) * 2 + '<', s | safe | title + '<'] | join
        [s | safe | first + '<', s | safe | last + '<', (s | safe).title() + '<'] | join
        [(s | safe).split()[0] + '<', (s | safe).splitlines()[0] + '<'] | join
        [(s | safe).replace('l', '<') + '>', s | safe | replace('l', '<') + '>'] | join
        ('-' | safe).join(['<', '>' | safe]) + '&'
        (s | safe).removeprefix(' ').strip('x ') + '<'
    """,
    "unpacking": """
        range(*xs[1:]) | list, dict(d, **{'b': 2, 'z': 3}), dict(a=1, **{}), s | replace(*'lL')
    """,
    "dict methods": """
        d.get('b'), d.get('z'), d.get('z', 0), d.keys() | list, d.values() | list, d.items() | list
    """,
    "filters": r"""
        s | trim, s | length, xs | count, d | length, x | length, nothing | trim, 1 | string + 'a'
        x | default('a'), nothing | default('a'), '' | d('a', true), 0 | default(1, boolean=true)
        xs | first, xs | last, s | last, [] | first, d | first, 'aé' | list, d | list, x | list
        xs | join, xs | join(', '), messages | join('/', attribute='role'), d | items | list
        s | upper, s | lower, s | title, "it's (a" | title, s | capitalize, s | replace('l', 1)
        xs | sort, xs | sort(reverse=true), ['b', 'A', 'a'] | sort, ['a', 'A'] | sort(true)
        d | dictsort, d | dictsort(true), {'a': 2, 'b': 1} | dictsort(by='value')
        messages | sort(attribute='role') | map(attribute='role') | list, xs | reverse | list
        xs | min, xs | max, xs | sum, ['a', 'A', 'b'] | unique | list, s | reverse
        '3' | int, ' 3.9 ' | int, 'a' | int(7), -2.5 | int, '1.5' | float, 2 | float, nothing | int
        'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true, true), 'a\nb' | indent('> ')
        ('<' + ('<' | safe) + '"') ~ '', '<' ~ ('<' | safe)
    """,
    "selection": """
        messages | selectattr('role', 'equalto', 'user') | list | length
        messages | rejectattr('role', 'in', ['user', 'tool']) | map(attribute='role') | join
        messages | selectattr('tool_calls') | map(attribute='tool_calls.0.id') | first
        messages | selectattr('tool_calls', 'undefined') | list | length
        messages | map(attribute='tool_calls', default=0) | list, xs | map('string') | list
        xs | select('odd') | list, xs | reject('>', 1) | list, [0, 1] | select | list
        nothing | select | list, 'yes' if [] | select else 'no', ['a '] | map('trim', 'a') | list
    """,
    "tojson": """
        d | tojson, d | tojson(indent=4), d | tojson(ensure_ascii=true), d | tojson(indent=0)
        d | tojson(separators=(',', ':'), sort_keys=true), messages | tojson, (d | tojson)[:-1]
        {1: (1.0, 1e22), none: [], true: ''} | tojson(indent='\\t')
    """,
    "tests": """
        x is defined, x is not defined, not x is defined, nothing is none, d.b is not none
        false is false, 0 is false, true is true, 1 is sameas true, xs is sameas xs
        3 is odd, 3 is even, 9 is divisibleby 3, 2 is in xs, 1 is eq 1, 1 is ne(1), 1 is lt 2
        x is defined and x is false, s is string or x.y
    """,
    "globals": """
        range(3) | list, range(1, 4) | list, range(5, -1, -2) | list, range(0) | list
        dict(a=1), dict(d, b=2), dict([('a', 1)]), namespace(a=1).a, namespace({'a': 2}).a
        strftime_now('%d %b %Y'), strftime_now('%A %H:%M:%S %j %%'), strftime_now('')
        strftime_now('[%z%Z] %f %-d %%z')
        strftime_now is defined, tools is none, documents is none, add_generation_prompt
    """,
}
STATEMENTS = {
    "if": "{% for n in xs %}{% if n == 1 %}a{% elif n == 2 %}b{% else %}c{% endif %}{% endfor %}",
    "loop variables": "{% for n in xs %}{{ loop.index, loop.index0, loop.first, loop.last,"
    "loop.length, loop.revindex, loop.revindex0, loop.previtem, loop.nextitem }}{% endfor %}",
    "nested loops": "{% for a in xs %}{% for b in 'ab' %}{{ loop.index }}{% endfor %}"
    "{{ loop.index }}{% endfor %}{{ loop }}",
    "loop filter": "{% for k, v in d.items() if k != 'e' %}{{ k }}{{ loop.last }}{% endfor %}",
    "nested targets": "{% for a, (b, c) in [[1, [2, 3]]] %}{{ a + b + c }}{% endfor %}",
    "loop else": "{% for n in x %}a{% else %}b{% endfor %}{% for n in s %}c{% else %}d{% endfor %}",
    "else after break": "{% for n in xs %}{% break %}{% else %}a{% endfor %}",
    "loop controls": "{% for n in range(9) %}{% if n == 1 %}{% continue %}{% endif %}"
    "{% if n == 3 %}{% break %}{% endif %}{{ n }}{% endfor %}",
    "set stays in a pass": "{% set a = 0 %}{% for n in xs %}{{ a }}{% set a = n %}{{ a }}"
    "{% endfor %}{{ a }}",
    "set leaves an if": "{% if true %}{% set messages = messages[1:] %}{% endif %}"
    "{{ messages | length }}",
    "default for a variable": "{% if not z is defined %}{% set z = 1 %}{% endif %}{{ z }}",
    "set a tuple": "{% set a, b = 1, 2 %}{{ b, a }}",
    "set a block": "{% set a | trim %} x{{ 1 }} {% endset %}[{{ a }}]",
    "namespace": "{% set ns = namespace(n=0, t='') %}{% for n in xs %}{% set ns.n = ns.n + n %}"
    "{% set ns.t = ns.t ~ n %}{% endfor %}{{ ns.n, ns.t, ns.z }}",
    "strings do not share growth": "{% set a = 'x' + 'y' %}{% set b = a + '1' %}"
    "{% set c = a + '2' %}{{ a, b, c, b + b }}",
    "macro": "{% macro m(a, b=a ~ '!', c=none) %}{{ a, b, c, s, n }}{% endmacro %}"
    "{% for n in [1] %}{{ m(1) + m(1, c=3) | upper }}{% endfor %}{{ m() }}",
    "recursive macro": "{% macro m(n) %}{% if n %}{{ n }}{{ m(n - 1) }}{% endif %}{% endmacro %}"
    "{{ m(20) }}",
    "comments": "a {# {{ x\n #}\n  {#- c -#}  b\n  {# d #} e",
    "raw": "{% raw %}\n{{ x }}{% if %}{# a\n  {% endraw %}\nb {%- raw -%} c {%- endraw -%} d",
    "line ends": "a\r\nb\rc{{ 'd\r\ne' }}\n\n",
    "indented blocks": "  {% if 1 %}\n\ta\n  {%+ endif +%}\n  {{ 1 }}\n x {% if 1 %} {% endif %}",
    "unknown filter not reached": "{% if false %}{{ 1 | fromjson }}{% endif %}a",
    "type tests": "{% for v in [x, none, true, 1, 1.0, s, xs, (), d, xs | select, namespace()] %}"
    "{{ v is boolean, v is integer, v is float, v is number, v is string, v is mapping,"
    "v is iterable, v is sequence, v is callable, v is undefined, not v }}{% endfor %}",
}
CONSTRUCTS = {
    **{
        name: "".join(f"{{{{ {line} }}}}\n" for line in lines.strip().splitlines())
        for name, lines in EXPRESSIONS.items()
    },
    **STATEMENTS,
}


def request(template, **variables):
    return {"template": template, "messages": MESSAGES, "kwargs": {**VARIABLES, **variables}}


def run(folder, template, **variables):
    return drive("chat", [request(template, **variables)], folder)[0]


@pytest.mark.parametrize("template", CONSTRUCTS.values(), ids=CONSTRUCTS)
def test_construct(tmp_path, template):
    assert run(tmp_path, template) == {"text": render(template, request(template))}


def test_generation_block_writes_its_body(tmp_path):
    assert run(tmp_path, "a{% generation %}b{% endgeneration %}c") == {"text": "abc"}


def test_white_space_control(tmp_path):
    rng = random.Random(1)

    def piece():
        left, right = rng.choices(["", "", "-", "+"], k=2)
        tags = [f"{{%{left} set a = 1 {right}%}}", f"{{#{left} c {right}#}}"]
        tags.append(f"{{{{{left} 1 {right.strip('+')}}}}}")
        inner = rng.choice(["", " ", "\n", "\n x\n "])
        tags.append(f"{{%{left} raw {right.strip('+')}%}}{inner}{{%{right} endraw {left}%}}")
        return rng.choice([*tags, " ", "  ", "\t", "\n", "\n", "\r\n", "\xa0", "x"])

    requests = [
        request("{##}" * (i % 2) + "".join(piece() for _ in range(9)) + "\n") for i in range(1500)
    ]
    for sent, reply in zip(requests, drive("chat", requests, tmp_path), strict=True):
        assert reply == {"text": render(sent["template"], sent)}, repr(sent["template"])


def test_floats_print_as_in_python(tmp_path):
    rng = random.Random(2)
    numbers = [
        round(rng.uniform(-9, 9), rng.randint(0, 17)) * 10.0 ** rng.randint(-25, 25)
        for _ in range(3000)
    ]
    assert run(tmp_path, "{{ numbers }}", numbers=numbers) == {"text": str(numbers)}


def test_format_specifications(tmp_path):
    """Whatever Python formats comes out the same, but for a float's precision without a type."""
    rng, requests, wanted = random.Random(4), [], []
    values = [0, 7, -255, -(2**63), True, 0.0, -0.0, 2.5, -1e-7, 1e22, 1234.5678, "", "né", None]
    while len(requests) < 3000:
        value, width = rng.choice(values), rng.choice(["", "1", "12"])
        precision, kind = rng.choice(["", "", ".0", ".3"]), rng.choice("sdoxXeEfFgG")
        flags = "".join(rng.choices("-+ #0", k=rng.randint(0, 3)))
        start = "".join(map(rng.choice, [["", "", "<", "é^", "*=", ">>"], [*"+- ", "", "", ""]]))
        start += rng.choice(["", "", "#", "0", "#0"])
        percent = rng.random() < 0.5
        if percent:
            spec = f"%{flags}{width}{precision}{kind}"
        else:
            kind = kind if precision or "#" in start else rng.choice([kind, "b", ""])
            spec = f"{{:{start}{width}{precision}{kind}}}"
        with contextlib.suppress(TypeError, ValueError):
            if value != 1e22 or kind != "d":  # That needs more than 64 bits.
                wanted.append(spec % (value,) if percent else spec.format(value))
                template = "{{ f % (v,) }}" if percent else "{{ f.format(v) }}"
                requests.append(request(template, f=spec, v=value))
    for sent, reply, want in zip(requests, drive("chat", requests, tmp_path), wanted, strict=True):
        assert reply == {"text": want}, sent["kwargs"]


def test_every_letter_changes_case_as_in_python(tmp_path):
    old = [chr(c) for c in range(0x10000) if unicodedata.ucd_3_2_0.category(chr(c))[0] == "L"]
    # Later versions of Unicode gave these two a capital, and Python may not know of it yet.
    text = " ".join(c for c in old if c not in "\u019b\u0264")
    for method in ["upper", "lower"]:
        got = run(tmp_path, f"{{{{ t.{method}() }}}}", t=text)["text"]
        assert got.split() == getattr(text, method)().split()


def test_gathering_text_in_a_variable_takes_linear_memory(tmp_path):
    template = (
        "{% set ns = namespace(t='') %}{% for i in range(50000) %}"
        "{% set ns.t = ns.t + '0123456789' %}{% endfor %}{{ ns.t | length }}"
    )
    assert run(tmp_path, template) == {"text": "500000"}


# jinja2 fails on these too.
ERRORS = {
    "raise_exception": (
        "{{ raise_exception('Roles must ' + 'alternate') }}",
        "Roles must alternate",
    ),
    "long message": ("{{ raise_exception('字' * 999) }}", "字字字"),
    "undefined": ("a\n\n{{ x.y }}", "line 3: 'x' is undefined"),
    "missing field": ("{{ 'a' + messages[0].name }}", "'name' is undefined"),
    "missing item": ("{{ messages[7].role }}", "'item 7' is undefined"),
    "string plus list": ("{{ 'a' + xs }}", "cannot apply + to a string and a list"),
    "loop over none": ("{% for a in nothing %}{% endfor %}", "cannot loop over none"),
    "order": ("{{ 1 < 'a' }}", "expected a number, not a string"),
    "zero": ("{{ 1 % 0 }}", "division by zero"),
    "zero step": ("{{ xs[::0] }}", "step cannot be zero"),
    "unpacking": ("{% set a, b = xs %}", "3 values"),
    "mutation": ("{{ xs.append(1) }}", "the method 'append' is not supported"),
    "attribute of a dict": ("{% set d.b = 2 %}", "cannot set an attribute of a dict"),
    "python's insides": ("{{ s.__class__.__mro__ }}", "'__class__' is undefined"),
    "extra argument": ("{% macro m() %}{% endmacro %}{{ m(1) }}", "the macro 'm'"),
    "missing argument": ("{{ s.replace('a') }}", "needs the argument 'new'"),
    "long range": ("{{ range(10 ** 9) }}", "limit of 100000"),
    "unknown filter": ("{% macro m() %}{{ 1 | nope }}{% endmacro %}", "the filter 'nope'"),
    "unknown test": ("{% if 1 is nope %}{% endif %}", "the test 'nope'"),
    "open block": ("{% if 1 %}", "expected 'endif', but the template ends"),
    "wrong end": ("{% if 1 %}\n{% endfor %}", "line 2: expected 'endif', not 'endfor'"),
    "stray end": ("{% endif %}", "'endif' has no block"),
    "open tag": ("{{ 1", "the template ends"),
    "open string": ("{{ 'a }}", "string is not closed"),
    "open comment": ("{# a", "comment is not closed"),
    "open raw block": ("{% raw %}a{% endra %}", "raw block is not closed"),
    "too few values": ("{{ '%s %s' % 1 }}", "too few values"),
    "too many values": ("{{ '%s' | format(1, 2) }}", "too many values"),
    "unnamed value": ("{{ '{a}'.format(b=1) }}", "no value named 'a'"),
    "open field": ("{{ 'a{'.format(1) }}", "the format 'a{' is malformed"),
    "text as a number": ("{{ '%d' % 'a' }}", "expected an integer"),
    "stars on a list": ("{{ dict(**xs) }}", "cannot apply ** to a list"),
    "stray break": ("{% break %}", "outside a loop"),
    "stray symbol": ("{{ 1 § 2 }}", "not '§'"),
}
# jinja2 would render these, or try for ever.
REFUSALS = {
    **{tag: (f"{{% {tag} %}}", f"the tag '{tag}'") for tag in ["include", "call", "with"]},
    "recursive loop": ("{% for a in xs recursive %}{% endfor %}", "recursive loop"),
    "grouped digits": ("{{ '{:,}'.format(1000) }}", "the format '{:,}'"),
    "wide field": ("{{ '%99999999999d' % 1 }}", "the format '%9"),
    "safe format": ("{{ '%s' | safe | format('<') }}", "marked safe"),
    "cycle": ("{% for a in xs %}{{ loop.cycle(1) }}{% endfor %}", "loop.cycle"),
    "overflow": ("{{ 9 ** 99 }}", "more than 64 bits"),
    "steps": (
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "more steps than",
    ),
    "steps in a search": (
        "{% set t = 'abcdefgh' * 99999 %}{% for a in range(99999) %}{{ 'z' in t }}{% endfor %}",
        "more steps than",
    ),
    "memory": ("{% for a in range(99999) %}{% set b = range(99999) %}{% endfor %}", "more memory"),
    "output": ("{% for a in range(99999) %}{{ s * 99 }}{% endfor %}", "text longer than"),
    "recursion": ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "nests deeper"),
    "parentheses": ("{{ " + "(" * 99999, "nests deeper"),
    "signs": ("{{ " + "- " * 99999, "nests deeper"),
    "blocks": ("{% if 1 %}" * 9999, "nests deeper"),
    "chain": ("{{ 1" + "+1" * 99999 + " }}", "nests deeper"),
    "data": (
        "{% set ns = namespace(a=1) %}{% for i in range(9999) %}{% set ns.a = [ns.a] %}"
        "{% endfor %}{{ ns.a }}",
        "nests deeper",
    ),
    "source": ("{}" * 600_000, "larger than"),
}


@pytest.mark.parametrize(("template", "message"), ERRORS.values(), ids=ERRORS)
def test_error_names_its_cause(tmp_path, template, message):
    with pytest.raises(Exception):  # noqa: B017 (Python's own errors pass through jinja2)
        render(template, request(template))
    assert message in run(tmp_path, template)["error"]


@pytest.mark.parametrize(("template", "message"), REFUSALS.values(), ids=REFUSALS)
def test_refusal_names_its_cause(tmp_path, template, message):
    reply = run(tmp_path, template)
    assert message in reply["error"]
    assert not reply.get("text")


def test_damaged_templates_never_crash(tmp_path):
    """Whatever a spliced template does, a text that both render must be the same."""
    rng, sources = random.Random(3), [t for t in STATEMENTS.values() if "macro" not in t]
    sources += [line for template in CONSTRUCTS.values() for line in template.split("}}\n")]
    requests = []
    for _ in range(3000):
        a, b = rng.choices(sources, k=2)
        at, start = rng.randint(0, len(a)), rng.randint(0, len(b))
        middle = b[start : start + rng.randint(0, 6)]
        requests.append(request(a[:at] + middle + a[at + rng.randint(0, 6) :] + "}}\n"))
    compared = 0
    for sent, reply in zip(requests, drive("chat", requests, tmp_path), strict=True):
        if "error" not in reply:
            try:
                want = render(sent["template"], sent)
            except Exception:
                continue
            if not re.search(r"range\(|dict_|Markup\(", want):  # These print as plain values.
                compared += 1
                assert reply["text"] == want, sent["template"]
    assert compared > 300
