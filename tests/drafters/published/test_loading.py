"""Which drafter a setting gives, what it is counted as, and what is refused."""

import json
import logging
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from forerun import LLM
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.readers import open_tensors
from forerun.config import EngineConfig
from forerun.drafters.published.multi_token import MultiToken
from forerun.drafters.published.network import Design, Network
from forerun.drafters.published.target import Target
from forerun.drafters.spec import Setup
from forerun.errors import InputError, ModelError
from forerun.ops.parameters import Matrix, Part
from forerun.ops.platform import Memory
from forerun.ops.reference import ReferenceOps
from forerun.runtime.batch import Segment
from forerun.runtime.loader import load_model
from forerun.runtime.spec import Storages, read_spec
from forerun.startup.budget import Budget
from forerun.startup.drafting import choose_drafters
from tests.checkpoints.gguf.convert import FOLDER
from tests.drafters.published.cases import Case
from tests.oracle import new_runner


def choose(target, memory=2**33, **arguments):
    """It reads none of the target's own weights."""
    config, checkpoint = EngineConfig(model=str(target), **arguments), Checkpoint.open(target)
    spec = read_spec(checkpoint)
    budget = Budget(config, spec, "float32", Memory(memory, memory))
    best, *_ = choose_drafters(Setup(config, checkpoint, spec, ReferenceOps()), budget)
    return best if best.source else None


def edit(folder, fields=None, tensors=None):
    """A key `a.b` is the field b of the section a. A tensor that becomes None is left out."""
    config, path = json.loads((folder / "config.json").read_text()), folder / "model.safetensors"
    for key, value in (fields or {}).items():
        section, _, field = key.rpartition(".")
        (config.setdefault(section, {}) if section else config)[field] = value
    (folder / "config.json").write_text(json.dumps(config))
    changed = load_file(path) | (tensors or {})
    save_file({name: tensor.clone() for name, tensor in changed.items() if tensor is not None}, path)


_LAYER = "transformer_layer_config"
_TAPS = "eagle_aux_hidden_state_layer_ids"
REFUSED = [
    ("eagle3-original", {"hidden_size": 48}, {}, "another model.*hidden size is 48, and this one's is 32"),
    ("eagle3-original", {"vocab_size": 400}, {}, "another model.*vocabulary size is 400"),
    ("eagle3-original", {f"eagle_config.{_TAPS}": [1, 17, 32]}, {}, r"layers \[1, 17, 32\], and this one has 8"),
    ("eagle3-original", {}, {"midlayer.mlp.up_proj.weight": None}, "lacks the tensor midlayer.mlp.up_proj.weight"),
    ("eagle3-original", {}, {"d2t": None}, "lacks the tensor d2t"),
    ("eagle3-original", {}, {"d2t": torch.zeros(100)}, "calls for 100 whole numbers"),
    ("eagle3-original", {}, {"d2t": torch.arange(100)}, "d2t .* does not hold offsets"),
    ("eagle3-original", {}, {"d2t": torch.full((100,), 300)}, "d2t .* does not hold offsets"),
    ("eagle3-speculators", {_TAPS: [1, 3]}, {}, r"fc.weight .* \[32, 96\], but the config calls for \[32, 64\]"),
    ("eagle3-speculators", {_TAPS: [3, 1, 6]}, {}, "must be a list of layers in ascending order"),
    ("eagle3-speculators", {"speculators_model_type": "peagle"}, {}, "layout 'peagle'.*among these.*eagle3"),
    ("eagle3-speculators", {f"{_LAYER}.model_type": "gemma3"}, {}, 'model_type to "gemma3"'),
    ("dflash-original", {"num_target_layers": 36}, {}, "number of layers is 36, and this one's is 8"),
    ("dflash-original", {"architectures": ["DominoDraftModel"]}, {}, "DominoDraftModel.*does not implement"),
    ("dflash-original", {"dflash_config.attention_value_scale": 0.5}, {}, "attention_value_scale to 0.5"),
    ("dflash2-original", {"dflash_config.conv_group_size": 5}, {}, "conv_group_size .* a divisor of hidden_size"),
    ("dflash2-original", {"dflash_config.selector_top_k": None}, {}, "selector_top_k .* is missing"),
    ("dflash2-original", {}, {"layers.1.mlp_conv.base_kernel": None}, "lacks the tensor layers.1.mlp_conv.base"),
    ("dflash-original", {"dflash_config.mask_token_id": 320}, {}, "mask_token_id .* at most 319"),
    ("dflash-original", {"dflash_config.block_size": 10**9}, {}, "block_size .* at most 62"),
    ("dflash-original", {"dflash_config.projector_type": "domino"}, {}, 'projector_type to "domino"'),
    ("eagle3-original", {}, {"lm_head.weight": None}, "lacks the tensor lm_head.weight"),
    ("dspark-gemma4", {"enable_moe_block": True}, {}, "enable_moe_block to true"),
    ("dspark-deepspec", {"markov_head_type": "rnn"}, {}, 'markov_head_type to "rnn"'),
    ("assistant", {"backbone_hidden_size": 64}, {}, "hidden size is 64"),
    ("assistant", {"text_config.head_dim": 16}, {}, "width of a head in sliding_attention is 16"),
    ("assistant-clusters", {}, {"masked_embedding.token_ordering": torch.zeros(320).long()}, "each token once"),
]


@pytest.mark.parametrize(("name", "fields", "tensors", "message"), REFUSED)
def test_drafter_that_cannot_serve_is_refused_with_the_cause(tmp_path, name, fields, tensors, message):
    case = Case(tmp_path, name)
    edit(case.drafter, fields, tensors)
    with pytest.raises(ModelError, match=message):
        choose(case.target, speculative_model=str(case.drafter))


@pytest.mark.parametrize("name", ["assistant", "dspark-gemma4"])
def test_drafter_of_gemma_4_is_refused_beside_another_family(cases, name):
    with pytest.raises(ModelError, match="of a Gemma 4, and this is a llama"):
        choose(cases("eagle3-original").target, speculative_model=str(cases(name).drafter))


@pytest.mark.parametrize(
    ("name", "method", "kind"),
    [
        ("eagle3-original", "eagle", "eagle3"),
        ("dflash-deepspec", "dflash", "dspark"),
        ("assistant", "mtp", "assistant"),
        ("mtp-qwen3_5", "qwen3_next_mtp", "mtp"),
    ],
)
def test_method_of_vllm_gives_its_kind(cases, name, method, kind):
    draft = choose(cases(name).target, speculative_config={"method": method, "model": str(cases(name).drafter)})
    assert draft.design.kind.name == kind


def test_assistant_is_refused_beside_ranks_that_do_not_divide_its_heads(tmp_path):
    case = Case(tmp_path, "assistant")
    edit(case.drafter, {"text_config.num_attention_heads": 2})
    with pytest.raises(InputError, match="tensor_parallel_size is 4, which does not divide the 2 attention heads"):
        choose(case.target, speculative_model=str(case.drafter), tensor_parallel_size=4)


def test_settings_that_do_not_go_with_the_drafter_are_refused(cases):
    target, drafter = cases("eagle3-original").target, str(cases("eagle3-original").drafter)
    for settings, message in [
        ({"method": "dflash", "model": drafter}, "holds the EAGLE-3 drafter of the method 'eagle3'"),
        ({"method": "eagle3", "model": str(target)}, "is no drafter of that kind"),
        ({"method": "eagle3"}, "needs a drafter"),
        ({"model": drafter, "asynchronous": True}, "speculative_async is for a draft model"),
    ]:
        with pytest.raises(InputError, match=message):
            choose(target, speculative_config=settings)


def test_auto_goes_on_without_a_module_that_is_absent_or_damaged_unless_a_method_asks_for_it(tmp_path, caplog):
    target = Case(tmp_path, "mtp-qwen3_5").target
    edit(target, tensors={"mtp.fc.weight": None})
    assert choose(target) is None
    assert "lacks the tensor mtp.fc.weight" in caplog.text
    with pytest.raises(ModelError, match="lacks the tensor"):
        choose(target, speculative_config={"method": "mtp"})
    edit(target, tensors={name: None for name in load_file(target / "model.safetensors") if name.startswith("mtp.")})
    caplog.clear()
    assert choose(target) is None
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    with pytest.raises(ModelError, match="holds no multi-token module"):
        choose(target, speculative_config={"method": "mtp"})


def test_module_in_a_file_of_llama_cpps_converter_has_the_weights_that_were_converted():
    """Those were a copy of the model's second layer, and ones."""
    checkpoint = Checkpoint.open(FOLDER / "qwen3_5.gguf")
    tensors, design = open_tensors(checkpoint, torch.float32), choose(checkpoint.name).design
    named = design.programs["body"].parameters
    parts = [part for each in named for part in (each.parts if isinstance(each, Matrix) else [each.part])]
    parts = [part for part in parts if part.name.startswith("mtp.")]
    assert len({part.name for part in parts}) == 15
    for part in parts:
        original = Part(part.name.replace("mtp.layers.0", "model.layers.1"), part.shape, part.rows)
        expected = tensors.read([original])[0] if ".layers." in part.name else torch.ones(part.shape)
        assert torch.equal(tensors.read([part])[0].float(), expected.float()), part.name
    network = Network(design, new_runner(load_model(checkpoint, ReferenceOps(), "float32")), "float32")
    states = network.run("body", torch.ones(2, 24), network.batch([Segment([0], 0, [5, 6])]))
    torch.testing.assert_close(states.square().mean(1), torch.full((2,), 4.0), atol=0.05, rtol=0)  # a gain of 1 + 1
    without = Checkpoint.open(FOLDER / "qwen3_5_moe.gguf")
    assert not MultiToken.is_built_into(Target(without, read_spec(without)))


def test_qwen4s_module_drafts_from_a_converted_file_as_from_its_two_projections():
    """The converter joined them. They were the identity for the token, and a reversal for each stream."""
    checkpoint = Checkpoint.open(FOLDER / "qwen4_exp.gguf")
    design, runner = choose(checkpoint.name).design, new_runner(load_model(checkpoint, ReferenceOps(), "float32"))
    apart = {"mtp.fc_embedding.weight": torch.eye(24), "mtp.fc_hidden.weight": torch.eye(24).flip(0)}
    stored = open_tensors(checkpoint, torch.float32)
    tensors = mock.Mock(holds=apart.__contains__)
    tensors.read = lambda parts: [apart[parts[0].name]] if parts[0].name in apart else stored.read(parts)
    streams, logits = torch.randn(2, 48), []
    for each in (design, Design(design.kind, tensors, design.storages, design.storages)):
        each.storages = Storages.of("float32")
        network = Network(each, runner, "float32")
        logits.append(network.run("head", network.run("body", streams, network.batch([Segment([0], 0, [5, 6])]))))
    torch.testing.assert_close(*logits)


def test_folder_of_speculators_stands_for_its_target_and_itself(cases, tmp_path):
    with LLM(cases("eagle3-speculators").drafter, max_num_seqs=1) as llm:
        assert llm.engine.config.model == str(cases("eagle3-speculators").target)
        assert "eagle3" in llm.engine.info.drafters
    with pytest.raises(InputError, match="speculative_model names another"):
        LLM(cases("eagle3-speculators").drafter, speculative_model="[ngram]")
    case = Case(tmp_path, "dflash-speculators")
    (case.target / "config.json").unlink()
    with pytest.raises(ModelError, match=r"is a drafter for .*target, which cannot be used"):
        LLM(case.drafter)


@pytest.mark.parametrize("name", ["eagle3-norm-each", "dspark-deepspec", "dflash2-original"])
def test_counted_memory_is_what_is_allocated_and_a_drafter_without_room_is_refused(cases, name):
    settings = {"speculative_model": str(cases(name).drafter), "speculative_model_quantization": "none"}
    draft = choose(cases(name).target, **settings)
    runner = new_runner(load_model(Checkpoint.open(cases(name).target), ReferenceOps(), "float32"), pages=10)
    with mock.patch.object(ReferenceOps, "pack", autospec=True, side_effect=ReferenceOps.pack) as packed:
        network = Network(draft.design, runner, "float32")
    weights = sum(part.nbytes for call in packed.call_args_list for part in call.args[1])
    assert weights == draft.design.weight_bytes(split=False) < draft.footprint.weights
    pages = sum(each.keys.nbytes + each.values.nbytes for each in network.state.pages.values())
    assert pages <= 10 * draft.footprint.page <= pages + 10 * 4 * 32  # and a feature for each page
    with pytest.raises(ModelError, match="no room for the"):
        choose(cases(name).target, memory=int(((256 << 20) + 800_000) / 0.9), **settings)
