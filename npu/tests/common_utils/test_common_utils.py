import copy
import inspect
import logging
import types

import pytest
import torch

from treadle import common_utils as cu

SIGNATURES = """
    get_had_pow2(n, norm=True); read_yaml(yaml_file_path); align_up(a, b); ceil_div(a, b)
    align_memory(tensor, alignment); update_settings(runner_settings, module_name, key, value); override(func)
    get_init_attn_mask(mask_length, device, valid_len=None); get_decode_mask(mask_length, device, position)
    superkernel_scope(enable, scope, options=None); npu_stream_switch(switch_flag, stream_tag, stream_priority=0)
    limit_core_num(switch_flag, aic_num, aiv_num); FakeContextManager(); npu_wait_tensor(switch_flag, out, wait_tensor)
    record_event(switch_flag, events, idx); wait_event(switch_flag, events, idx)
    record_stream(switch_flag, out, stream_id); npu_prefetch(switch_flag, weight, depend, size, offset=0)
    process_infer_time(infer_time_rec, token_count); remove_padding_left(tensor, pad_id)
    obtain_mtp_stats(next_n, model_name, total_accepted_num, cnt, infer_time_rec)
    remove_eos_right(output_tensorlist, eos_id); detokenize_outputs(generate_ids_list, tokenizer, input_lens)
    check_common_parallel_settings(world_size, runner_settings); update_common_vars(world_size, runner_settings)
    weight_dequant(weight, scale, block_size=128)
"""


def test_signatures_are_upstreams():
    for expected in map(str.strip, SIGNATURES.strip().replace("\n", ";").split(";")):
        name = expected.partition("(")[0]
        parameters = inspect.signature(getattr(cu, name)).parameters.values()
        plain = [str(each.replace(annotation=each.empty)) for each in parameters if each.kind != each.KEYWORD_ONLY]
        assert f"{name}({', '.join(plain)})" == expected
    assert [(mode.name, mode.value) for mode in cu.MicroBatchMode] == [
        ("DISABLE", 0),
        ("PREFILL_MICRO_BATCH_DP_EP", 1),
        ("PREFILL_MICRO_BATCH_SP_TP_EP", 2),
    ]
    assert cu.override(abs)(-3) == 3


def test_rounding_up():
    assert [cu.ceil_div(5, 2), cu.ceil_div(4, 2), cu.ceil_div(-5, 2), cu.ceil_div(10**30 + 1, 10**30)] == [3, 2, -2, 2]
    assert [cu.align_up(5, 4), cu.align_up(8, 4), cu.align_up(0, 4)] == [8, 8, 0]
    for function in (cu.ceil_div, cu.align_up):
        for divisor in (0, -2):
            with pytest.raises(ValueError, match="above 0"):
                function(4, divisor)


@pytest.mark.parametrize("alignment", [1, 6, 64, 100, 512])
def test_aligned_views(alignment):
    whole = torch.zeros(200)
    for start in range(17):
        tensor = whole[start:]
        first = next(index for index in range(200) if (tensor.data_ptr() + 4 * index) % alignment == 0)
        view = cu.align_memory(tensor, alignment)
        assert (view.data_ptr(), len(view)) == (tensor.data_ptr() + 4 * first, len(tensor) - first)
        assert len(cu.align_memory(tensor, alignment, size=5)) == 5


def test_what_cannot_be_aligned():
    aligned = cu.align_memory(torch.zeros(64), 64)
    odd = torch.frombuffer(aligned.numpy().data.cast("B"), dtype=torch.float32, offset=1, count=40)
    for tensor, alignment, message in [
        (torch.zeros(8, 8), 64, "contiguous 1-D"),
        (aligned[::2], 64, "contiguous 1-D"),
        (aligned[1:4], 64, "skips 15 of 3 elements"),
        (aligned, 0, "alignment must be a whole number, 1 or more"),
        (odd, 64, "none of this tensor's 4-byte elements"),
    ]:
        with pytest.raises(ValueError, match=message):
            cu.align_memory(tensor, alignment)


def test_hadamard():
    signs = torch.tensor([[(-1) ** (row & column).bit_count() for column in range(32)] for row in range(32)])
    assert torch.equal(cu.get_had_pow2(32, norm=False), signs.bfloat16())
    assert torch.equal(cu.get_had_pow2(32), (signs / 32**0.5).bfloat16())
    assert cu.get_had_pow2(1).dtype == torch.bfloat16
    for wrong in (0, -4, 12, 4.0):
        with pytest.raises(ValueError, match="n must be"):
            cu.get_had_pow2(wrong)


def test_masks_keep_their_conventions():
    causal = [[0, 1, 1], [0, 0, 1], [0, 0, 0]]
    assert cu.get_init_attn_mask(3, "cpu").dtype == torch.bool
    assert cu.get_init_attn_mask(3, "cpu").tolist() == cu.get_init_attn_mask(3, "cpu", 0).tolist() == causal
    assert cu.get_init_attn_mask(3, "cpu", 2).tolist() == [[0, 1, 1], [0, 0, 0], [0, 0, 0]]
    assert not cu.get_init_attn_mask(3, "cpu", 4).any()
    assert cu.get_decode_mask(4, "cpu", 2).dtype == torch.float32
    assert cu.get_decode_mask(4, "cpu", 2).tolist() == [[1, 1, 0, 0]]


def test_weight_dequant():
    ones, scale = torch.ones(3, 3), torch.tensor([[1.0, 2], [3, 4]])
    for weight in (ones, ones.to(torch.float8_e4m3fn)):
        result = cu.weight_dequant(weight, scale, 2)
        assert (result.tolist(), result.dtype) == ([[1, 1, 2], [1, 1, 2], [3, 3, 4]], torch.float32)
    assert ones.eq(1).all()
    with pytest.raises(ValueError, match=r"needs a scale of shape \[1, 1\], not \[2, 2\]"):
        cu.weight_dequant(ones, scale)


def test_padding():
    def stripped(rows, pad, **options):
        return [row.tolist() for row in cu.remove_padding_left(torch.tensor(rows), pad, **options)]

    assert stripped([[0, 0, 5]], 0) == [[5]]
    assert stripped([[0, 0, 0], [0, 5, 0], [4, 5, 6]], 0) == [[], [5, 0], [4, 5, 6]]
    assert stripped([[2, 2, 5]], 2, lengths=[2]) == [[2, 5]]
    with pytest.raises(ValueError, match="not shape"):
        stripped([5], 0)
    with pytest.raises(ValueError, match="a length of 4"):
        stripped([[2, 2, 5]], 2, lengths=[4])


def test_eos_is_kept_and_never_added():
    assert cu.remove_eos_right([torch.tensor([5, 2, 7, 2]), torch.tensor([5, 7]), [2], []], 2) == [
        [5, 2],
        [5, 7],
        [2],
        [],
    ]
    assert cu.remove_eos_right([[5, 3, 2]], [2, 3]) == [[5, 3]]


def test_detokenizing_cuts_by_id_and_logs_no_text(caplog):
    caplog.set_level(logging.DEBUG)
    pieces = ["a", "b", "</s>", "<", "/s>"]

    def texts(rows, lengths, eos=2, **options):
        def decode(ids, skip_special_tokens):
            return "".join(pieces[token] for token in ids)

        return cu.detokenize_outputs(rows, types.SimpleNamespace(decode=decode, eos_token_id=eos), lengths, **options)

    assert texts([[0, 2, 1], torch.tensor([0, 0])], [2, 1]) == ["b", "a"]
    assert texts(torch.tensor([[2, 3, 4, 0, 2, 1], [0, 1, 2, 0, 0, 0]]), 1) == ["</s>a", "b"]
    assert texts([[0, 1, 2]], 0, eos=[2, 1]) == texts([[0, 1, 2]], 0, eos_id={1}) == ["a"]
    assert texts([[0, 2]], 0, eos=None) == ["a</s>"]
    assert texts([], 3) == []
    assert not caplog.text
    with pytest.raises(ValueError, match="each of the 3 rows"):
        texts([[0]] * 3, [0, 0])


def test_time_a_token_leaves_the_prefills_token_out():
    assert cu.process_infer_time([1, 0.1, 0.1, 0.1, 0.1, 1], 11) == pytest.approx(0.05)
    assert cu.process_infer_time([1, 0.1, 0.1, 0.1, 0.1, 1], torch.tensor(6)) == pytest.approx(0.1)
    assert [cu.process_infer_time(*case) for case in (([], 0), ([3], 9), ([3, 1], 1))] == [0, 3, 3]


@pytest.mark.parametrize("cnt", [3, 4])
def test_mtp_stats_whether_or_not_cnt_includes_prefill(caplog, cnt):
    caplog.set_level(logging.INFO, "treadle")
    assert cu.obtain_mtp_stats(1, "toy", torch.tensor([3]), cnt, [1, 0.1, 0.1, 0.1]) == pytest.approx(0.1)
    assert "100.00 ms a step, 50.00 ms a token" in caplog.text
    cu.obtain_mtp_stats(1, "toy", torch.tensor([1, 2]), cnt, [1, 0.1, 0.1, 0.1])
    assert "1.50 drafts accepted" in caplog.text


def test_read_yaml(tmp_path):
    with pytest.raises(ValueError, match=r"cannot read .*r\.yaml"):
        cu.read_yaml(str(tmp_path / "r.yaml"))
    (tmp_path / "r.yaml").write_bytes("\ufeffa:\r\n  b: 1\r\n".encode())
    assert cu.read_yaml(tmp_path / "r.yaml") == {"a": {"b": 1}}
    (tmp_path / "r.yaml").write_text("a: 1\nb: !!python/name:os.getcwd\n")
    with pytest.raises(ValueError, match=r"r\.yaml:2: not valid YAML"):
        cu.read_yaml(tmp_path / "r.yaml")


def test_update_settings():
    settings = {"a": {"b": 1}}
    assert cu.update_settings(settings, "a", "b", 2) is settings
    assert settings == {"a": {"b": 2}}
    with pytest.raises(ValueError, match="no section c"):
        cu.update_settings(settings, "c", "b", 2)


def test_derived_sizes_are_added_in_place_and_pass_the_check_again():
    parallel, data = {"attn_tp_size": 4, "embed_tp_size": 2, "moe_ep_size": 2}, {"batch_size": 1}
    settings = {"parallel_config": parallel, "data_config": data, "model_config": {"next_n": 3}}
    for _ in range(2):
        assert cu.update_common_vars(4, settings) is None
        cu.check_common_parallel_settings(4, settings)
        assert [parallel[f"{name}_size"] for name in ("attn_dp", "moe_dp", "moe_ep", "embed_dp")] == [1, 4, 4, 2]
        assert data == {"batch_size": 1, "batch_size_per_rank": 1, "max_position_embeddings": 160}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"data_config": None, "parallel_config": {"step_size": 3, "mtp_size": 3}},
        {"data_config": {"batch_size": 2}, "parallel_config": {"cp_size": 4}},
    ],
)
def test_no_rank_is_given_a_batch_of_none(settings):
    cu.update_common_vars(4, settings)
    assert settings["data_config"]["batch_size_per_rank"] == 1


@pytest.mark.parametrize("function", [cu.check_common_parallel_settings, cu.update_common_vars])
@pytest.mark.parametrize(
    ("parallel", "batch", "message"),
    [
        ({}, 1, "batch_size 1 must be a multiple of attn_dp_size 4"),
        ({}, 6, "use 4 or 8"),
        ({"attn_tp_size": 0}, 4, "attn_tp_size must be a whole number"),
        ({"moe_tp_size": -2}, 4, "moe_tp_size must be a whole number"),
        ({"kvp_size": True}, 4, "kvp_size must be a whole number"),
        ({"cp_size": 3}, 4, "cp_size 3 must divide world_size 4"),
    ],
)
def test_wrong_settings_are_refused_and_left_alone(function, parallel, batch, message):
    settings = {"parallel_config": parallel, "data_config": {"batch_size": batch}}
    before = copy.deepcopy(settings)
    with pytest.raises(ValueError, match=message):
        function(4, settings)
    assert settings == before
