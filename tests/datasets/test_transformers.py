"""A transformers model gives the same results in a process that never built one."""

import pytest

from tests.support import run_script

pytestmark = pytest.mark.integration

PROGRAM = """
import multiprocessing, os, sys
os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
import pyobjstore

def attention_of(model):
    return next(m for m in model.modules() if type(m).__name__.endswith("Attention"))

def build(kind):
    import torch, transformers as t
    sizes = dict(
        vocab_size=50, hidden_size=16, intermediate_size=16, num_attention_heads=2, num_hidden_layers=2
    )

    class ScriptModel(t.LlamaForCausalLM):
        pass

    torch.manual_seed(0)
    cls, config = {
        "encoder": (t.BertForMaskedLM, t.BertConfig(**sizes)),
        "decoder": (t.LlamaForCausalLM, t.LlamaConfig(**sizes)),
        "script": (ScriptModel, t.LlamaConfig(**sizes)),
        "both": (
            t.BartForConditionalGeneration,
            t.BartConfig(
                vocab_size=50, d_model=16, encoder_layers=2, decoder_layers=2, encoder_ffn_dim=16,
                decoder_ffn_dim=16, encoder_attention_heads=2, decoder_attention_heads=2,
            ),
        ),
    }[kind]
    config._attn_implementation = "eager"
    model = cls(config).eval()
    attention_of(model).register_forward_hook(lambda module, inputs, output: (output[0] * 2, *output[1:]))
    return model

def results(model):
    import torch
    for _ in range(20):  # a new hook must not take the number, and so the place, of one that came along
        attention_of(model).register_forward_hook(print).remove()
    tokens = torch.tensor([[3, 4, 5]])
    options = dict(output_hidden_states=True, output_attentions=True)
    outputs = [model(tokens, **options)]
    if model.can_generate():
        outputs.append(model.generate(tokens, max_new_tokens=3, return_dict_in_generate=True, **options))

    def plain(value):
        return value.tolist() if torch.is_tensor(value) else value and [plain(part) for part in value]

    return [{name: plain(part) for name, part in out.items() if name != "past_key_values"} for out in outputs]

def as_in_a_new_process():
    from torch.utils.hooks import RemovableHandle
    from transformers import modeling_utils
    modeling_utils._CAN_RECORD_REGISTRY.clear()
    RemovableHandle.next_id = 0

def results_of_file(path):
    return results(pyobjstore.load(path).get())

def saved(model):
    pyobjstore.save(pyobjstore.put(model), sys.argv[1])
    return sys.argv[1]

if __name__ == "__main__":
    with pyobjstore.Executor(1) as pool, multiprocessing.get_context("spawn").Pool(1) as plain_pool:
        ready = pool.submit(as_in_a_new_process), plain_pool.apply_async(as_in_a_new_process)
        ways = {
            "put": lambda model: pool.submit(results, pyobjstore.put(model)).result(),
            "argument": lambda model: pool.submit(results, model).result(),
            "share": lambda model: plain_pool.apply(pyobjstore.share(lambda: results(model))),
            "file": lambda model: plain_pool.apply(results_of_file, [saved(model)]),
        }
        for kind in ("encoder", "decoder", "both", "script"):
            as_in_a_new_process()
            expected = results(build(kind))
            assert any("hidden_states" in name for name in expected[0]), expected[0].keys()
            assert any("attentions" in name for name in expected[0]), expected[0].keys()
            as_in_a_new_process()
            model = build(kind)
            for when in ("new", "called"):
                for way, send in ways.items():
                    pool.submit(as_in_a_new_process).result()
                    plain_pool.apply(as_in_a_new_process)
                    assert send(model) == expected, (kind, when, way)
                assert results(model) == expected, (kind, when, "the original")
        model.get_compiled_call(None)
        assert ways["put"](model) == expected
    print("alike")
"""


def test_outputs_are_alike_by_every_way_before_and_after_the_first_call(tmp_path):
    """One program does it all, because each new process takes seconds to import transformers."""
    assert run_script(PROGRAM, tmp_path / "model.pos", timeout=200) == "alike\n"
