"""Writes `layouts.json` and `recorded.safetensors` with the drafters' authors' code. It uses nothing of Forerun.

It needs an environment of its own, with speculators 0.9, dflash 0.1 and transformers 5.19.

Usage: python -m tests.drafters.published.record
"""

import json
import tempfile
from pathlib import Path
from unittest import mock

import dflash.model
import speculators.models as theirs
import torch
import transformers
from safetensors.torch import load_file, save_file
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.convert.eagle.eagle3_converter import Eagle3Converter
from speculators.convert.mtp.converter import MTPConverter
from speculators.proposals.greedy import GreedyTokenProposalConfig
from speculators.train.vocab_mapping import build_vocab_mappings_from_distribution
from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator

from tests.drafters.published.cases import LAYOUTS, RECORDED, TEXT, write
from tests.families.cases import FULL, SLIDING, config_of
from tests.tiny import CONTEXT, VOCAB_SIZE

PATH = [150, 31]
TRIMMED, WIDTH, BLOCK, MASK = 100, 32, 5, 300
SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": WIDTH, "intermediate_size": 40, "max_position_embeddings": CONTEXT}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
LAYER = SIZES | {"num_hidden_layers": 1, "head_dim": 8, "rope_theta": 300.0, "rms_norm_eps": 1e-5}
TWO = LAYER | {"num_hidden_layers": 2}
MIXED = TWO | {"layer_types": [SLIDING, FULL], "use_sliding_window": True, "sliding_window": 9}
DFLASH2 = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 6, "selector_top_k": 40}
NARROW = {"hidden_size": 16, "num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]}
NARROW |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "use_double_wide_mlp": False}
TARGETS = {
    "llama": config_of("llama", **SIZES, num_hidden_layers=8),
    "qwen3_5": config_of("qwen3_5", **SIZES, mtp_num_hidden_layers=1, tie_word_embeddings=True),
    "qwen3_5_moe": config_of("qwen3_5_moe", **SIZES, mtp_num_hidden_layers=1, num_experts=4),
    "gemma4": config_of("gemma4", **SIZES),
    "gemma4-wide": config_of("gemma4-experts", **SIZES, sliding_window=200),
    "gemma4-unified": SIZES
    | {"model_type": "gemma4_unified_text", "num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2}
    | {"head_dim": 8, "global_head_dim": 16, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
}

root = Path(tempfile.mkdtemp())
layouts, recorded, targets = {"targets": {}, "drafters": {}}, {}, {}


def saved(model):
    """The config and the tensors as the model's own package saves them."""
    folder = Path(tempfile.mkdtemp(dir=root))
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    config = (folder / "config.json").read_text().replace(json.dumps(str(root / "llama")), '"TARGET"')
    shapes = {name: list(tensor.shape) for name, tensor in tensors.items() if tensor.is_floating_point()}
    return {"config": json.loads(config), "shapes": shapes}


def add_target(name, config):
    own = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    shapes = saved(transformers.AutoModelForCausalLM.from_config(own))["shapes"]
    if "mtp_num_hidden_layers" in config:
        last = "model.layers.1."
        shapes |= {key.replace(last, "mtp.layers.0."): shapes[key] for key in shapes if key.startswith(last)}
        shapes |= {f"mtp.{norm}.weight": [WIDTH] for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
        shapes["mtp.fc.weight"] = [WIDTH, 2 * WIDTH]
    layouts["targets"][name] = {"config": config, "shapes": shapes}
    targets[name] = transformers.AutoModelForCausalLM.from_pretrained(write(root / name, layouts["targets"][name]))


def add(name, layout, lists=None, target="llama", path=PATH):
    """Returns the drafter's folder."""
    layouts["drafters"][name] = layout | {"target": target, "path": path}
    recorded.update({f"{name}/{key}": tensor.clone() for key, tensor in (lists or {}).items()})
    return write(root / "drafters" / name, layout, root / target, lists)


def fill(model, folder):
    assert not model.load_state_dict(load_file(folder / "model.safetensors"), strict=False).unexpected_keys
    return model.eval()


def states(tokens, target="llama"):
    return targets[target](torch.tensor([tokens]), output_hidden_states=True, use_cache=False).hidden_states


def trimmed():
    counts = {token: token * 7919 % 331 for token in range(VOCAB_SIZE)}
    d2t, t2d = build_vocab_mappings_from_distribution(counts, TRIMMED, VOCAB_SIZE)
    return {"d2t": d2t, "t2d": t2d}


def widened(logits, lists):
    return logits if not lists else torch.full((3, VOCAB_SIZE), -torch.inf).masked_scatter(lists["t2d"], logits)


def speculator(kind, family, layer, lists, **fields):
    layer = transformers.AutoConfig.for_model(family, **layer)
    layer._attn_implementation = "sdpa"
    verifier = VerifierConfig.from_pretrained(str(root / "llama"))
    about = {"proposal_methods": [GreedyTokenProposalConfig()], "default_proposal_method": "greedy"}
    about = SpeculatorsConfig(algorithm=kind.__name__.removesuffix("DraftModel").lower(), verifier=verifier, **about)
    size = TRIMMED if lists else VOCAB_SIZE
    model = kind(
        kind.config_class(transformer_layer_config=layer, draft_vocab_size=size, speculators_config=about, **fields)
    )
    model.load_vocab_mappings(*((lists["t2d"], lists["d2t"]) if lists else (None, None)))
    model.load_verifier_weights()
    return model


def eagle3_logits(model):
    tokens, logits = TEXT + PATH, []
    hidden = torch.cat([states(tokens)[tap] for tap in model.target_layer_ids], dim=2)
    batch = {"input_ids": torch.tensor(tokens), "hidden_states": hidden[0], "lengths": torch.tensor([len(tokens)])}
    batch |= dict.fromkeys(("verifier_last_hidden_states", "loss_mask", "position_ids"), torch.arange(len(tokens)))
    batch = theirs.eagle3.shift_batch(batch)
    model.lm_head.register_forward_hook(lambda _, __, out: logits.append(out[0, len(TEXT) - 2]))
    model(batch["hidden_states"][None], batch["input_ids"][None], torch.zeros(1, len(tokens) - 1), ttt_steps=3)
    return torch.stack(logits)


def eagle3(name, family, layer, lists, **fields):
    model = speculator(theirs.Eagle3DraftModel, family, layer, lists, **fields)
    recorded[name] = widened(eagle3_logits(fill(model, add(name, saved(model), lists))), lists)


def eagle3_sliding():
    """As speculators' trainer makes one by default. Below the first depth, its window does not move on as ours does."""
    name, layer = "eagle3-sliding", MIXED | LAYER | {"layer_types": [SLIDING]}
    eagle3(name, "llama", layer, trimmed(), eagle_aux_hidden_state_layer_ids=[1, 3, 6])
    recorded[name] = recorded[name][:1]


def eagle3_of_model_optimizer():
    """Its config counts layers by their outputs, and it borrows both of the target's tables."""
    name, taps = "eagle3-nvidia", [2, 4, 5]
    model = speculator(theirs.Eagle3DraftModel, "llama", LAYER, None, eagle_aux_hidden_state_layer_ids=taps)
    shapes = {key: shape for key, shape in saved(model)["shapes"].items() if not key.startswith(("embed", "lm_head"))}
    config = LAYER | {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"}
    config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [1, 3, 4], "use_aux_hidden_state": True}
    recorded[name] = eagle3_logits(fill(model, add(name, {"config": config, "shapes": shapes})))


def eagle3_original():
    """Through speculators' converter, which also chooses the layers to read."""
    name, lists = "eagle3-original", trimmed()
    shapes = saved(speculator(theirs.Eagle3DraftModel, "llama", LAYER, lists))["shapes"]
    shapes = {key.replace("layers.0.", "midlayer."): shape for key, shape in shapes.items() if "embed" not in key}
    config = LAYER | {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "draft_vocab_size": TRIMMED}
    folder = add(name, {"config": config | {"torch_dtype": "float32"}, "shapes": shapes}, lists)
    Eagle3Converter().convert(folder, root / "converted", str(root / "llama"), validate=False)
    config = theirs.Eagle3DraftModel.config_class.from_pretrained(root / "converted")
    config.transformer_layer_config._attn_implementation = "sdpa"
    model = theirs.Eagle3DraftModel.from_pretrained(root / "converted", config=config)
    model.embed_tokens.weight.fill_(torch.nan)  # it is left as it lay in memory, and is loaded only if that has NaN
    model.load_verifier_weights()
    recorded[name] = widened(eagle3_logits(model), lists)


def deepspec(name, architecture, model, layer, logits, **fields):
    """DeepSpec is no package. Its tensors have speculators' names, and its config counts layers by their outputs."""
    shapes = {key: list(tensor.shape) for key, tensor in model.state_dict().items() if "verifier" not in key}
    config = layer | fields | {"architectures": [architecture], "model_type": "qwen3", "num_target_layers": 8}
    config["target_layer_ids"] = [tap - 1 for tap in model.target_layer_ids]
    recorded[name] = logits(fill(model, add(name, {"config": config, "shapes": shapes})))


def block_logits(model):
    tokens = TEXT + PATH + [0] * BLOCK
    hidden = states(tokens)
    is_anchor = (torch.arange(len(tokens)) == len(TEXT) - 1)[None]
    with mock.patch(f"{type(model).__module__}.compute_metrics", return_value=(None, None)) as scored:
        tapped = torch.cat([hidden[tap] for tap in model.target_layer_ids], dim=2)
        model(tapped, torch.tensor([tokens]), is_anchor, hidden[-1], torch.zeros(1, len(tokens)), max_anchors=1)
    logits, *_ = scored.call_args.args or [scored.call_args.kwargs["unary_logits"]]
    return logits[0, 0 if model.config.sample_from_anchor else 1 :][:3]


def block_speculator(kind, layer, lists, **fields):
    fields |= {"aux_hidden_state_layer_ids": [1, 4, 6], "block_size": BLOCK, "mask_token_id": MASK}
    return speculator(kind, "qwen3", layer, lists, **fields)


def block(name, kind, layer, lists, **fields):
    model = block_speculator(kind, layer, lists, **fields)
    recorded[name] = widened(block_logits(fill(model, add(name, saved(model), lists))), lists)


def dflash_original(name, layer, target="llama", **fields):
    """The authors run Gemma 4 only in their code for MLX, which takes the embeddings with the target's factor."""
    own, masks = targets[target], torch.tensor([[TEXT[-1]] + [MASK] * (BLOCK - 1)])
    config = transformers.Qwen3Config(**layer, dflash_config={"mask_token_id": MASK} | fields)
    config.block_size, config.num_target_layers = BLOCK, own.config.num_hidden_layers
    model = dflash.model.DFlashDraftModel(config)
    fill(model, add(name, saved(model), target=target))
    hidden = model(
        position_ids=torch.arange(len(TEXT) - 1 + BLOCK)[None],
        noise_embedding=own.get_input_embeddings()(masks) * fields.get("input_embedding_scale", 1),
        target_hidden=dflash.model.extract_context_feature(states(TEXT[:-1], target), model.target_layer_ids),
    )
    recorded[name] = model.compute_logits(hidden[:, 1 - BLOCK :], own.lm_head)[0, :3]


def selected(select):
    """`select` gives a row's candidates and their scores after a token, for each token of the path."""
    rows = [select(depth, torch.tensor([token])) for depth, token in enumerate(TEXT[-1:] + PATH)]
    tokens, scores = (torch.stack([each.flatten() for each in column]) for column in zip(*rows, strict=True))
    return torch.full((3, VOCAB_SIZE), -torch.inf).scatter(1, tokens, scores)


def dflash2_original():
    """The authors' selector hands its scores only to their sampler, so they are read there."""
    name, own = "dflash2-original", targets["llama"]
    fields = DFLASH2 | {"mask_token_id": MASK, "block_size": BLOCK, "output_multiplier": 1.5}
    fields |= {"target_layer_ids": [0, 3, 5], "final_logit_softcapping": 4.0}
    layer = MIXED | {"layer_types": [SLIDING] * 2, "sliding_window": 100, "is_causal": False, "num_target_layers": 8}
    model = dflash.model.DFlash2DraftModel(transformers.Qwen3Config(**layer, dflash_config=fields))
    layout = saved(model)
    layout["shapes"] = {key.replace("_codebook.weight", "_codebook"): each for key, each in layout["shapes"].items()}
    model = dflash.model.DFlash2DraftModel.from_pretrained(add(name, layout))
    hidden = model(
        position_ids=torch.arange(len(TEXT) - 1 + BLOCK)[None],
        noise_embedding=own.get_input_embeddings()(torch.tensor([[TEXT[-1]] + [MASK] * (BLOCK - 1)])),
        target_hidden=dflash.model.extract_context_feature(states(TEXT[:-1]), model.target_layer_ids),
    )[:, 1:]

    def select(depth, previous):
        with mock.patch("dflash.model._sampling_probs", wraps=dflash.model._sampling_probs) as sampler:
            _, candidates, _ = model.propose(hidden[:, depth : depth + 1], previous, own.lm_head, 1.0)
        return candidates, sampler.call_args.args[0]

    recorded[name] = selected(select)


def dflash2_of_speculators():
    name, outputs = "dflash2-speculators", []
    model = block_speculator(theirs.DFlash2DraftModel, TWO, None, **DFLASH2 | {"conv_kernel_size": 3})
    fill(model, add(name, saved(model)))
    model.norm.register_forward_hook(lambda _, __, out: outputs.append(out[0, 1:]))
    logits = block_logits(model)
    select = model.candidate_selector.select
    recorded[name] = selected(lambda depth, token: select(logits[[depth]], outputs[0][[depth]], token))


def gemma4_dspark():
    """DeepSpec's model, made of transformers' own layers: the text's rows enter each one's attention as features."""
    name, target, taps, rank = "dspark-gemma4", "gemma4-unified", [0, 2], 6
    config = TARGETS[target] | {"model_type": "gemma4_text", "num_hidden_layers": 2, "layer_types": [FULL] * 2}
    config |= {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 4.0, "tie_word_embeddings": False}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config)).model
    shapes = {key: list(tensor.shape) for key, tensor in model.state_dict().items()}
    shapes |= {"fc.weight": [WIDTH, 2 * WIDTH], "hidden_norm.weight": [WIDTH], "lm_head.weight": [VOCAB_SIZE, WIDTH]}
    shapes |= {f"markov_head.markov_w{number}.weight": [VOCAB_SIZE, rank] for number in (1, 2)}
    config |= {"architectures": ["Gemma4DSparkModel"], "num_target_layers": 4, "target_layer_ids": taps}
    config |= {"block_size": BLOCK, "mask_token_id": MASK, "markov_rank": rank, "markov_head_type": "vanilla"}
    tensors = load_file(add(name, {"config": config, "shapes": shapes}, target=target) / "model.safetensors")
    assert not model.load_state_dict(tensors, strict=False).missing_keys

    tapped = dflash.model.extract_context_feature(states(TEXT[:-1], target), taps)
    features = torch.rms_norm(tapped @ tensors["fc.weight"].T, [WIDTH], tensors["hidden_norm.weight"], 1e-6)
    for layer in model.layers:
        layer.input_layernorm.register_forward_hook(lambda _, __, out: torch.cat([features, out[:, -BLOCK:]], dim=1))
    tokens = torch.tensor([TEXT + [MASK] * (BLOCK - 1)])
    everything = {FULL: torch.ones(1, 1, tokens.shape[1], tokens.shape[1], dtype=torch.bool)}
    rows = model.eval()(tokens, attention_mask=everything, use_cache=False).last_hidden_state[0, -BLOCK:][:3]
    bias = tensors["markov_head.markov_w1.weight"][TEXT[-1:] + PATH] @ tensors["markov_head.markov_w2.weight"].T
    recorded[name] = 4 * torch.tanh(rows @ tensors["lm_head.weight"].T / 4) + bias


def multi_token(target):
    """speculators' layer, with each guess appended to the text as in vLLM. Its own loop over depths is for training."""
    own = targets[target]
    model = theirs.MTPDraftModel(theirs.MTPDraftModel.config_class(transformer_layer_config=own.config))
    assert not model.load_state_dict(MTPConverter().convert_to_state_dict(root / target), strict=False).unexpected_keys
    hidden, logits = states(TEXT[:-1], target)[-1], []
    for depth in range(3):
        positions = torch.arange(hidden.shape[1])[None]
        out = model.mtp_layers[0](
            hidden,
            own.model.embed_tokens(torch.tensor([TEXT[1:] + PATH[:depth]])),
            attention_mask=(positions <= positions.T)[None, None],
            position_embeddings=model.rotary_emb(hidden, positions.expand(3, -1, -1)),
        )[:, -1:]
        hidden = torch.cat([hidden, out], dim=1)
        logits.append(own.lm_head(out)[0, 0])
    layouts["drafters"][f"mtp-{target}"] = {"target": target, "path": PATH}
    recorded[f"mtp-{target}"] = torch.stack(logits)


def assistant(name, target, **fields):
    text = TARGETS[target] | NARROW | {"num_kv_shared_layers": 3, "enable_moe_block": False}
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=WIDTH, **fields)
    order = {"masked_embedding.token_ordering": torch.randperm(VOCAB_SIZE)} if fields else None
    folder = add(name, saved(transformers.Gemma4AssistantForCausalLM(config)), order, target)
    model, own = transformers.Gemma4AssistantForCausalLM.from_pretrained(folder), targets[target]
    model.generation_config.num_assistant_tokens = 3
    outputs = own(torch.tensor([TEXT[:-1]]), output_hidden_states=True, return_shared_kv_states=True)
    kept = text["sliding_window"] - 1  # by a sliding cache, between passes
    outputs.shared_kv_states[SLIDING] = tuple(each[:, :, -kept:] for each in outputs.shared_kv_states[SLIDING])
    settings = transformers.GenerationConfig(max_length=CONTEXT)
    given = torch.tensor([TEXT])
    generator = SinglePositionMultiTokenCandidateGenerator(given, model, own.get_input_embeddings(), settings, {})
    tokens, (logits,) = generator.get_candidates(given, {}, outputs, False, 0)
    layouts["drafters"][name]["path"] = tokens[0, -3:-1].tolist()
    # It gives the tokens that it does not score one value, below all others.
    recorded[name] = logits.masked_fill(logits == logits.amin(1, keepdim=True), -torch.inf) if fields else logits


def main():
    torch.manual_seed(0)
    for name, config in TARGETS.items():
        add_target(name, config)
    eagle3_original()
    taps = {"eagle_aux_hidden_state_layer_ids": [1, 3, 6]}
    eagle3("eagle3-speculators", "llama", LAYER, trimmed(), norm_before_residual=True, **taps)
    eagle3("eagle3-norm-each", "qwen3", TWO, None, fc_norm=True, norm_output=True, **taps)
    eagle3("eagle3-norm-all", "llama", LAYER | {"attention_bias": True}, trimmed(), norm_before_fc=True, **taps)
    model = speculator(theirs.Eagle3DraftModel, "qwen3", LAYER, None, eagle_aux_hidden_state_layer_ids=[1, 2, 4, 5, 7])
    deepspec("eagle3-deepspec", "Qwen3Eagle3Model", model, LAYER, eagle3_logits)
    dflash_original("dflash-original", TWO, target_layer_ids=[0, 3, 5])
    scales = {"input_embedding_scale": 2.0, "output_multiplier": 1.5, "final_logit_softcapping": 4.0}
    dflash_original("dflash-sliding", MIXED, **scales)
    block("dflash-speculators", theirs.DFlashDraftModel, MIXED, trimmed(), sliding_window_non_causal=True)
    block("dspark-speculators", theirs.DSparkDraftModel, TWO, trimmed(), markov_rank=6)
    for name, rank in (("dspark-deepspec", 6), ("dflash-deepspec", 0)):
        fields = {"markov_rank": rank, "enable_confidence_head": bool(rank)}
        model = block_speculator(theirs.DSparkDraftModel, TWO, None, **fields)
        deepspec(name, "Qwen3DSparkModel", model, TWO, block_logits, block_size=BLOCK, mask_token_id=MASK, **fields)
    multi_token("qwen3_5")
    multi_token("qwen3_5_moe")
    assistant("assistant", "gemma4")
    clusters = {"use_ordered_embeddings": True, "num_centroids": 16, "centroid_intermediate_top_k": 3}
    assistant("assistant-clusters", "gemma4-wide", **clusters)
    eagle3_sliding()
    eagle3_of_model_optimizer()
    dflash_original("dflash-gemma4", TWO, "gemma4", target_layer_ids=[0, 2])
    gemma4_dspark()
    dflash2_original()
    dflash2_of_speculators()
    LAYOUTS.write_text(json.dumps(layouts, separators=(",", ":")) + "\n")
    save_file({name: tensor.contiguous() for name, tensor in recorded.items()}, RECORDED)


if __name__ == "__main__":
    with torch.no_grad():
        main()
