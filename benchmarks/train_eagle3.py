"""Trains a small EAGLE-3 for SmolLM2-135M with the `speculators` package's model and loss, and saves it with that.

It uses nothing of Forerun, and needs an environment with speculators 0.9. The texts are the target's own greedy answers
to one narrow kind of request, so that a few CPU minutes suffice. `eagle3_acceptance.py` reads what it writes.

    python benchmarks/train_eagle3.py FOLDER
"""

import copy
import itertools
import json
import random
import sys
from pathlib import Path

import torch
from speculators.losses import resolve_loss_config
from speculators.models.eagle3 import Eagle3DraftModel, shift_batch
from transformers import AutoModelForCausalLM, AutoTokenizer

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
TAPS = [2, 15, 27]
ANSWER, DEPTH, VOCABULARY, EPOCHS, TEXTS_AT_ONCE = 40, 3, 2048, 6, 4
READERS = ["boss", "teacher", "landlord", "neighbor", "friend", "client", "doctor", "coach"]
AIMS = ["ask about", "complain about", "apologize for"]
TOPICS = ["meeting", "noise", "invoice", "schedule", "delay", "report", "parking", "party", "trip", "contract", "bill"]
HELD_OUT_TOPICS = ["deadline", "repair"]


def answers(topics):
    """For each request: its tokens with the answer, the length of the prompt, and the target's hidden states."""
    prompts = [
        f"<|im_start|>user\nWrite an email to my {reader} to {aim} the {topic}.<|im_end|>\n<|im_start|>assistant\n"
        for reader, aim, topic in itertools.product(READERS, AIMS, topics)
    ]
    texts = []
    for _, group in itertools.groupby(sorted(tokenizer(prompts).input_ids, key=len), key=len):
        for batch in torch.tensor(list(group)).split(132):
            tokens, states, cache, unread = batch, [], None, batch
            for _ in range(ANSWER + 1):
                last = []  # transformers gives the last state only after the final norm, which the loss applies itself
                with target.model.norm.register_forward_pre_hook(lambda _, x, last=last: last.append(x[0])):
                    out = target(unread, past_key_values=cache, output_hidden_states=True, logits_to_keep=1)
                states.append(torch.cat([*(out.hidden_states[tap] for tap in TAPS), *last], dim=2))
                cache, unread = out.past_key_values, out.logits.argmax(2)
                tokens = torch.cat([tokens, unread], dim=1)
            texts += zip(tokens[:, :-1], itertools.repeat(batch.shape[1]), torch.cat(states, dim=1))
            print(len(texts), "answers", flush=True)
    return texts


def packed(texts):
    width, rows = target.config.hidden_size, []
    for number, (tokens, prompt, states) in enumerate(texts):
        positions = torch.arange(len(tokens))
        row = {"input_ids": tokens, "hidden_states": states[:, :-width], "loss_mask": positions >= prompt}
        row |= {"verifier_last_hidden_states": states[:, -width:], "position_ids": positions}
        row = shift_batch(row | {"lengths": torch.tensor([len(tokens)])})
        rows.append(row | {"document_ids": torch.full(tuple(row.pop("lengths")), number)})
    return {key: torch.cat([row[key] for row in rows])[None] for key in rows[0] if key != "lengths"}


def new_drafter(texts):
    counts = torch.bincount(torch.cat([tokens for tokens, _, _ in texts]), minlength=target.config.vocab_size)
    kept = counts.argsort(descending=True, stable=True)[:VOCABULARY].sort().values
    layer = copy.deepcopy(target.config)
    layer.num_hidden_layers, layer.intermediate_size, layer.tie_word_embeddings = 1, 768, False
    return Eagle3DraftModel.from_training_args(
        layer,
        t2d=torch.zeros_like(counts, dtype=torch.bool).index_fill_(0, kept, True),
        d2t=kept - torch.arange(VOCABULARY),
        draft_vocab_size=VOCABULARY,
        norm_before_residual=True,
        ttt_steps=DEPTH,
        target_layer_ids=TAPS,
        verifier_name_or_path=TARGET,
        draft_attn_impl="sdpa",
    ).float()


def train(drafter, texts):
    optimizer = torch.optim.AdamW([each for each in drafter.parameters() if each.requires_grad], fused=True)
    steps = EPOCHS * -(-len(texts) // TEXTS_AT_ONCE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps, pct_start=0.1)
    for epoch in range(EPOCHS):
        random.shuffle(texts)
        for first in range(0, len(texts), TEXTS_AT_ONCE):
            _, loss, metrics = drafter(**packed(texts[first : first + TEXTS_AT_ONCE]), ttt_steps=DEPTH, loss_config=kl)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(drafter.parameters(), 1.0)
            optimizer.step()
            schedule.step()
        print(
            f"epoch {epoch}: first guess right {metrics['full_acc_0_sum'] / metrics['full_acc_0_total']:.2f}",
            flush=True,
        )


def guesses(drafter, text):
    """`guesses[depth][i]` is the package's guess at token i + depth + 2, given the true tokens before it."""
    drafted, _, _ = drafter(**packed([text]), ttt_steps=DEPTH, loss_config=kl)
    tokens, prompt, _ = text
    return {"tokens": tokens.tolist(), "prompt": prompt, "guesses": [(i + drafter.d2t[i])[0].tolist() for i in drafted]}


folder = Path(sys.argv[1])
random.seed(0)
torch.manual_seed(0)
kl = resolve_loss_config("kl_div", "eager")
tokenizer = AutoTokenizer.from_pretrained(TARGET)
target = AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32).requires_grad_(False)
training, held_out = answers(TOPICS), answers(HELD_OUT_TOPICS)
model = new_drafter(training)
train(model, training)
model.save_pretrained(folder)
with torch.no_grad():
    (folder / "held_out.json").write_text(json.dumps([guesses(model.eval(), text) for text in held_out]))
