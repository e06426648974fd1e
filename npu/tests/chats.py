"""Chat templates with one syntax of each form, and a tiny model that knows one answer by heart."""

import json

import tokenizers
import torch

from npu.tests import tiny


def _template(calls, thought="<think>\n{{ m.reasoning_content }}\n</think>\n\n", text="{{ m.content }}", prompt=""):
    return (
        "{% if tools %}<tools>{{ tools | tojson }}{{ eos_token }}{% endif %}"
        "{% for m in messages %}<{{ m.role }}>"
        "{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
        f"{{% if m.reasoning_content %}}{thought}{{% endif %}}{{% if m.content %}}{text}{{% endif %}}"
        f"{{% for call in m.tool_calls or [] %}}{{% set f = call.function %}}{calls}{{% endfor %}}"
        "{% endif %}{{ eos_token }}{% endfor %}"
        f"{{% if add_generation_prompt %}}<assistant>{prompt}{{% endif %}}"
    )


def _each(argument, between=""):
    return f"{{% for k, v in f.arguments.items() %}}{argument}{{{{ '' if loop.last else '{between}' }}}}{{% endfor %}}"


_RAW = "{{ v if v is string else v | tojson }}"
_FENCED = (
    "{% macro put(v) %}{% if v is string %}<q>{{ v }}<q>{% elif v is mapping %}{{ '{' }}{% for k, w in v | dictsort %}"
    "{{ k }}:{{ put(w) }}{{ '' if loop.last else ',' }}{% endfor %}}{% elif v is sequence %}[{% for w in v %}"
    "{{ put(w) }}{{ '' if loop.last else ',' }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
TEMPLATES = {
    "json": _template("<call>\n{{ f | tojson }}\n</call>"),
    "json_list": _template(
        "{% if call.id | length != 9 %}{{ raise_exception('an id has nine letters') }}{% endif %}"
        "{{ '[CALLS][' if loop.first else ', ' }}{{ dict(f, id=call.id) | tojson }}{{ ']' if loop.last }}"
    ),
    "bare_json": _template("{% if loop.first %}{{ {'name': f.name, 'input': f.arguments} | tojson }}{% endif %}"),
    "json_text": _template("<call>{{ f.name }}:{{ loop.index0 }}<with>{{ '' + f.arguments }}</call>"),
    "tagged": _template(
        "<call>\n<tool={{ f.name }}>\n" + _each(f"<arg={{{{ k }}}}>\n{_RAW}\n</arg>\n") + "</tool>\n</call>",
        prompt="<think>\n{% if enable_thinking is false %}\n\n</think>\n\n{% endif %}",
    ),
    "key_value": _template("<call>{{ f.name }}" + _each(f"<key>{{{{ k }}}}</key><is>{_RAW}</is>") + "</call>"),
    "typed_tags": _template(
        '<use tool="{{ f.name }}">'
        + _each(f'<arg name="{{{{ k }}}}" text="{{{{ "yes" if v is string else "no" }}}}">{_RAW}</arg>')
        + "</use>"
    ),
    "python": _template(
        "{{ '<calls>[' if loop.first else ', ' }}{{ f.name }}("
        + _each("{{ k }}={{ '%r' % (v,) }}", ", ")
        + "){{ ']</calls>' if loop.last }}"
    ),
    "fenced": _FENCED + _template("<call>use:{{ f.name }}{{ put(f.arguments) }}</call>"),
    "channels": _template(
        "{% if loop.first %} to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
        "{{ f.arguments | tojson }}{% endif %}",
        thought="<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|><assistant>",
        text="<|channel|>final<|message|>{{ m.content }}",
    ),
    "addressed": _template(
        "{{ '' if loop.first else '<next>' }} to={{ f.name }}<body>{{ f.arguments | tojson }}",
        thought=" to=self<body>{{ m.reasoning_content }}<next>",
        text=" to=user<body>{{ m.content }}",
    ),
}


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": "It helps.", "parameters": parameters}}


def write_chat(folder, template, added=(), **settings):
    """Added tokens that look like tags are special."""
    tiny.write_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([tokenizers.AddedToken(t, special=t[0] + t[-1] == "<>", normalized=False) for t in added])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings |= {"bos_token": "<eos>", "eos_token": "<eos>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_reciter(folder, template, pieces):
    """After any other token it says the first of `pieces`, after each the next, and at last the end token."""
    end = tiny.CONFIG["eos_token_id"]
    ids = range(end + 1, end + 1 + len(pieces))

    def learn(tensors):
        for name, tensor in tensors.items():
            tensor.fill_(1 if name.endswith("norm.weight") else 0)
        state = torch.zeros(tiny.VOCABULARY, dtype=torch.long)
        state[ids] = torch.arange(1, len(pieces) + 1)
        tensors["model.embed_tokens.weight"][torch.arange(tiny.VOCABULARY), state] = 1
        tensors["lm_head.weight"][[*ids, end], torch.arange(len(pieces) + 1)] = 4

    assert len(set(pieces)) == len(pieces)
    return write_chat(tiny.write_model(folder, edit=learn, max_position_embeddings=2048), template, pieces)
