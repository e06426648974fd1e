"""`treadle serve` on a model whose words a test chooses, in Hermes' syntax for calls and reasoning.

Only the logits are replaced. They favour the next token of the prompt's last script, so templates, grammars, parsing
and the cache all run as they do for any model. With no script, the random model speaks.
"""

import json
import re

TEMPLATE = """\
{%- if tools %}<system>Tools:{% for tool in tools %} {{ tool.function | tojson }}{% endfor %}{{ eos_token }}{% endif %}
{%- for m in messages %}<{{ m.role }}>
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{- m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{{- eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}<assistant>
{%- if enable_thinking is false %}<think></think>{% endif %}
{%- endif %}"""
PROGRAM = ("-c", "from npu.tests.server.parrot import main; main()")


def say(text):
    """The script, for any message, that makes the model answer with this text."""
    return f"[[{text.encode().hex()}]]"


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"


def main():
    from treadle.cli.main import main
    from treadle.runtime.requests import Generation

    create, receive = Generation.__init__, Generation.receive

    def with_script(self, index, prompt, decoding, **options):
        create(self, index, prompt, decoding, **options)
        tokenizer = decoding.prompts.tokenizer
        scripts = re.findall(r"\[\[([0-9a-f]*)\]\]", tokenizer.decode(prompt))
        self.script = tokenizer.encode(bytes.fromhex(scripts[-1]).decode() + "<eos>") if scripts else []

    def follow_script(self, logits):
        if self.script:
            logits = logits.copy()
            logits[self.script.pop(0)] += 1000
        receive(self, logits)

    Generation.__init__, Generation.receive, Generation.draw = with_script, follow_script, lambda *_: None
    main()
