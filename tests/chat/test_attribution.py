from forerun.chat.attribution import Attribution
from forerun.outputs import Update


def test_parts_that_lag_and_lack_their_tags_keep_each_tokens_drafter():
    attribution = Attribution()
    attribution.add(Update(0, token_texts=["<think>", "So", " it", " is"], sources=["head", None, "head", "head"]))
    assert attribution.runs("So it") == [("So", None), (" it", "head")]
    attribution.add(Update(0, token_texts=["</think>", "\n", "So", "!"], sources=[None, None, "lookup", None]))
    assert attribution.runs(" is") == [(" is", "head")]
    assert attribution.runs("So!") == [("So", "lookup"), ("!", None)]
