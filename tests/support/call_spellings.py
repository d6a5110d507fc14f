"""How each family writes calls, which are pairs of a name and arguments."""

import json


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _raw(value):
    return value if isinstance(value, str) else _json(value)


def _listed(calls, key="arguments"):
    return _json([{"name": name, key: arguments} for name, arguments in calls])


def _each(spell, opening="", closing="", between=""):
    return lambda calls: opening + between.join(spell(*call) for call in calls) + closing


def _glm(name, arguments):
    pairs = (
        f"<arg_key>{k}</arg_key><arg_value>{_raw(v)}</arg_value>" for k, v in arguments.items()
    )
    return f"<tool_call>{name}{''.join(pairs)}</tool_call>"


def _coder(name, arguments):
    pairs = (f"<parameter={k}>\n{_raw(v)}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{''.join(pairs)}</function>\n</tool_call>"


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _json(value)


def _dsml(name, arguments):
    lines = [
        f'<｜DSML｜parameter name="{key}" string="{_json(isinstance(value, str))}">'
        f"{_raw(value)}</｜DSML｜parameter>"
        for key, value in arguments.items()
    ]
    return "\n".join([f'<｜DSML｜invoke name="{name}">', *lines, "</｜DSML｜invoke>"])


def _deepseek(form):
    def spell(name, arguments):
        return f"<｜tool▁call▁begin｜>{form.format(name, _json(arguments))}<｜tool▁call▁end｜>"

    return _each(spell, "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "\n")


def _kimi(name, arguments):
    head = f"<|tool_call_begin|>functions.{name}:0<|tool_call_argument_begin|>"
    return f"{head}{_json(arguments)}<|tool_call_end|>"


def _olmo(spell_value):
    def spell(name, arguments):
        return f"{name}({', '.join(f'{k}={spell_value(v)}' for k, v in arguments.items())})"

    return _each(spell, "<function_calls>", "</function_calls>", "\n")


def _harmony(header):
    def spell(name, arguments):
        return f"{header.format(name)}<|message|>{_json(arguments)}"

    return _each(spell, between="<|end|><|start|>assistant")


# By a name for the spelling: the parser that reads it, and a function from calls to text.
SPELLINGS = {
    "deepseek r1": ("deepseek_v3", _deepseek("function<｜tool▁sep｜>{}\n```json\n{}\n```")),
    "deepseek v3.1": ("deepseek_v3", _deepseek("{}<｜tool▁sep｜>{}")),
    "dsml": (
        "deepseek_v32",
        _each(_dsml, "<｜DSML｜function_calls>\n", "\n</｜DSML｜function_calls>", "\n"),
    ),
    "forced": (None, _listed),
    "gemma4": ("gemma4", _each(lambda n, a: f"<|tool_call>call:{n}{_gemma(a)}<tool_call|>")),
    "glm": ("glm", _each(_glm)),
    "granite": ("granite", lambda calls: f"<|tool_call|>{_listed(calls)}"),
    "granite 3.1": ("granite", lambda calls: f"<tool_call> {_listed(calls)}"),
    "harmony": ("harmony", _harmony("<|channel|>commentary to=functions.{} <|constrain|>json")),
    "harmony by role": ("harmony", _harmony(" to=functions.{}<|channel|>commentary json")),
    "hermes": ("hermes", _each(lambda *call: f"<tool_call>{_listed([call])[1:-1]}</tool_call>")),
    "kimi": ("kimi_k2", _each(_kimi, "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>")),
    "llama": ("llama3_json", lambda calls: _listed(calls, "parameters")[1:-1]),
    "mistral": ("mistral", _each(lambda name, a: f"[TOOL_CALLS]{name}[ARGS]{_json(a)}")),
    "mistral list": ("mistral", lambda calls: f"[TOOL_CALLS]{_listed(calls)}"),
    "olmo": ("olmo3", _olmo(_json)),
    "olmo in python": ("olmo3", _olmo(repr)),
    "phi": ("phi4_mini_json", lambda calls: f"<|tool_call|>{_listed(calls)}<|/tool_call|>"),
    "phi functools": ("phi4_mini_json", lambda calls: f"functools{_listed(calls)}"),
    "qwen3.5": ("qwen3_coder", _each(_coder, between="\n")),
}
