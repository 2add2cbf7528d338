"""How memory is divided among full pages, window pages and slots of state, against what is then allocated."""

import json

import pytest

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.config.room import Room
from forerun.errors import ModelError
from forerun.ops import create_ops
from forerun.ops.platform import Memory
from forerun.ops.reference import ReferenceOps
from forerun.paging.layout import PAGE_SLOTS
from forerun.runtime.cache import KVCache
from forerun.runtime.footprint import Footprint
from forerun.runtime.loader import load_model
from forerun.runtime.spec import read_spec
from forerun.startup import budget
from forerun.startup.budget import Budget
from forerun.step import MAX_GUESSES
from tests.families.cases import config_of

LONG = 100_000
WINDOW = 64
MODELS = {
    "full": config_of("llama"),
    "sliding": config_of("mistral", sliding_window=WINDOW),
    "mixed": config_of("qwen2", use_sliding_window=True, sliding_window=WINDOW, max_window_layers=1),
    "recurrent": config_of("qwen3_5"),
}
WIDTHS = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
EVEN = {  # sizes that the back ends hardly pad; only the loaded sizes count the biases
    "llama": WIDTHS,
    "gpt2": {"n_embd": 128, "n_inner": 256, "n_head": 4},
    "granitemoe": WIDTHS | {"num_local_experts": 32},
    "qwen3_5": WIDTHS | {"head_dim": 32, "linear_value_head_dim": 64, "linear_key_head_dim": 32},
}


@pytest.fixture
def checkpoint(tmp_path):
    def with_random_weights(config):
        (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "float32"}))
        return Checkpoint.open_dummy(str(tmp_path))

    return with_random_weights


@pytest.fixture
def divide(checkpoint):
    """Gives the sizes for `free` bytes beside the weights, the longest text, and the bytes of such a cache."""

    def divided(model, free, context=LONG, on_cpu=False, **settings):
        spec = read_spec(checkpoint(MODELS[model] | {"max_position_embeddings": context}))
        memory = Memory(1 << 50, budget._WORKSPACE + spec.weight_bytes("float32") + free, shared=on_cpu)
        config = EngineConfig(model=model, **settings)
        sizes, longest = Budget(config, spec, "float32", memory).cache(Footprint())
        state = KVCache(ReferenceOps(), spec, sizes, "float32").state
        stores = *state.pages.values(), *state.recurrent.values()
        return (
            sizes,
            longest,
            sum(tensor.nbytes for store in stores for tensor in vars(store).values() if tensor is not None),
        )

    return divided


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("free", [300_000, 1_000_000, 25_000_000])
def test_the_cache_fills_the_memory_and_no_more(divide, model, free):
    sizes, longest, allocated = divide(model, free)
    assert 0.97 * free < allocated <= free
    assert sizes.pages * PAGE_SLOTS >= longest


@pytest.mark.parametrize("model", MODELS)
def test_a_cpus_cache_holds_one_context_or_the_bytes_of_the_weights_unless_a_share_is_given(divide, checkpoint, model):
    weights = read_spec(checkpoint(MODELS[model])).weight_bytes("float32")
    sizes, longest, allocated = divide(model, 10**9, context=128, on_cpu=True)
    assert longest == 128 and 0.9 * weights < allocated <= weights
    sizes, longest, allocated = divide(model, 10**9, on_cpu=True)
    assert longest == LONG <= sizes.pages * PAGE_SLOTS
    one_text = divide(model, 10**9, max_num_seqs=1)[2]
    assert allocated <= max(weights, (1 if model == "full" else 4 / 3) * one_text)
    assert divide(model, 10**9, on_cpu=True, gpu_memory_utilization=0.9)[2] > 10 * allocated
    assert divide(model, 300_000, on_cpu=True)[2] <= 300_000


def test_sliding_layers_reach_a_longer_text_in_the_same_memory(divide):
    full, mixed, sliding = (divide(model, 4_000_000)[1] for model in ("full", "mixed", "sliding"))
    assert full == pytest.approx(4_000_000 / (2 * 2 * 2 * 12 * 4), abs=PAGE_SLOTS)  # layers, keys and values, heads
    assert 1.3 * full < mixed < 2 * full
    assert sliding == LONG


def test_window_pages_serve_a_batch_where_a_whole_text_does_not_fit_and_else_grow_with_the_others(divide):
    one_pass = WINDOW + 256 + MAX_GUESSES
    alone, batch = (divide("mixed", 4_000_000, max_num_seqs=count)[0] for count in (1, 64))
    assert 0 <= alone.window_pages * PAGE_SLOTS - one_pass < 3 * PAGE_SLOTS
    assert 10 * one_pass < batch.window_pages * PAGE_SLOTS <= batch.pages * PAGE_SLOTS / 2
    some, more = (divide("mixed", free, context=2048)[0] for free in (2_000_000, 4_000_000))
    assert more.pages - some.pages == more.window_pages - some.window_pages > 300


@pytest.mark.parametrize("model", MODELS)
def test_ample_memory_is_not_taken_for_more_than_the_running_texts_could_use(divide, model):
    sizes, longest, _ = divide(model, 10**9, context=512, max_num_seqs=3)
    assert longest == 512 and 3 * 512 <= sizes.pages * PAGE_SLOTS <= 3 * (512 + MAX_GUESSES + PAGE_SLOTS)
    assert sizes.window_pages == (sizes.pages if model in ("sliding", "mixed") else 0)
    assert sizes.states == (3 if model == "recurrent" else 0)


def test_recurrent_state_takes_a_third_at_most_and_saves_none_without_a_prefix_cache(divide):
    cached, _, _ = divide("recurrent", 3_000_000)
    assert 1 < cached.states < cached.saved_states and cached.states < 64
    assert cached.pages * PAGE_SLOTS * (2 * 2 * 24 * 4) > 0.66 * 3_000_000
    uncached, _, _ = divide("recurrent", 3_000_000, enable_prefix_caching=False)
    assert uncached.states > cached.states and uncached.saved_states == 0


def test_slots_of_state_give_way_to_the_length_that_was_asked_for(divide):
    sizes, longest, allocated = divide("recurrent", 3_000_000, max_model_len=7000)
    assert longest == 7000 and sizes.states >= 1 and allocated <= 3_000_000
    with pytest.raises(ModelError, match="does not fit"):
        divide("recurrent", 3_000_000, max_model_len=7800)


@pytest.mark.parametrize("family", EVEN)
@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_sizes_that_are_counted_before_loading_are_those_of_the_loaded_matrices(checkpoint, family, quantization):
    model = load_model(
        checkpoint(config_of(family, vocab_size=512, **EVEN[family])), create_ops(device="cpu"), "float32", quantization
    )
    assert model.spec.weight_bytes(quantization or "float32") == pytest.approx(model.nbytes, rel=0.04)
    assert model.spec.pass_bytes(quantization or "float32") == pytest.approx(model.pass_bytes, rel=0.04)


def test_a_pass_is_charged_for_the_experts_that_its_rows_choose(checkpoint):
    spec = read_spec(checkpoint(config_of("granitemoe")))
    experts = 2 * 5 * 3 * 72 * 44 * 4  # layers, experts, matrices and their float32 weights
    assert spec.pass_bytes("float32", rows=1000) == spec.weight_bytes("float32")
    assert spec.pass_bytes("float32") == spec.weight_bytes("float32") - experts * 3 // 5


def test_routers_are_counted_in_the_type_that_was_asked_for(checkpoint):
    spec = read_spec(checkpoint(config_of("granitemoe")))
    assert 2 * spec.weight_bytes("bfloat16") == spec.weight_bytes("float32")


@pytest.mark.parametrize("model", MODELS)
def test_among_several_models_a_long_context_leaves_half_of_the_room_to_the_others(checkpoint, model):
    spec = read_spec(checkpoint(MODELS[model] | {"max_position_embeddings": 10**7}))
    room = Room(budget._WORKSPACE + spec.weight_bytes("float32") + (free := 200_000_000), shared=True)
    shared = Budget(EngineConfig(model=model), spec, "float32", Memory(1 << 50, 0), room=room)
    sizes, longest = shared.cache(Footprint())
    assert longest > 8192 and shared.total(sizes, Footprint()) <= room.limit - 0.45 * free


def test_among_several_models_a_cache_holds_one_text_however_much_is_free(checkpoint):
    spec = read_spec(checkpoint(MODELS["full"] | {"max_position_embeddings": LONG}))
    shared = Budget(EngineConfig(model="m"), spec, "float32", Memory(1 << 50, 0), room=Room(1 << 40, shared=True))
    sizes, longest = shared.cache(Footprint())
    assert longest == LONG and sizes.pages * PAGE_SLOTS < LONG + MAX_GUESSES + PAGE_SLOTS
