"""What one request may ask for."""

MAX_BODY_BYTES = 4 * 1024 * 1024
MAX_NESTING = 64
MAX_PARTS = 100_000
"""Strings, arrays and objects in a body, keys included."""
MAX_VALUES = 500_000
"""Values of any kind, such as token ids."""
MAX_PROMPT_BYTES = 128 * 1024
PROMPT_BYTES_PER_TOKEN = 16
"""A prompt's text may have this many bytes for each token of the context, if that is more. Prose has about 4."""
UNRENDERED_FACTOR = 3
"""A conversation may be this much larger than its prompt's limit: JSON adds to it, and templates drop old thoughts."""
MAX_TOKENIZED_BYTES = 1024 * 1024
MAX_DETOKENIZED_TOKENS = 256 * 1024
"""For the two routes that take text past the context. Neither limit is ever less than a prompt's."""
MAX_MESSAGES = 4096
TOKENS_PER_MESSAGE = 8
"""A chat may have one message for this many tokens of the context. ChatML's frame alone takes five."""
FEW_MESSAGES = 1024
"""It may have this many in any case."""
MAX_INPUT_ITEMS = 8192
"""Of a response. An assistant's turn is several."""
MAX_METADATA_PAIRS = 16
MAX_METADATA_KEY = 64
MAX_METADATA_VALUE = 512
"""OpenAI's limits on a response's `metadata`. Those of a key and a value are in characters."""
MAX_STORED_RESPONSES = 4096
MAX_STORED_BYTES = 128 * 1024 * 1024
LEAST_STORED_SHARE = 4 * MAX_BODY_BYTES
"""Of one API key, however many there are, so that its longest conversation can be stored."""
MAX_ENCODED_TEXTS = 2048
"""To embed or to rerank, as at OpenAI."""
MAX_TOOLS = 128
MAX_SAMPLES = 128
"""Prompts times `n`, unless `--max-n` is more."""
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 256
MAX_LISTED_TOKENS = 1024
"""In `logit_bias`, and in `stop_token_ids`. The engine's thread goes through them for each token and guess."""
MAX_PREDICTION_BYTES = 256 * 1024
"""For all of a request's samples together, since each has its own copy of the prediction."""
MAX_DICTATED_CHARACTERS = 128 * 1024
"""The text that a schema requires, for all the samples together: the engine's thread works through it for each."""
MAX_OPTIONAL_PROPERTIES = 2048
"""Of one object, for one sample. The work grows with their square, so four samples may have half as many."""
MAX_UNSENT_TOKENS = 8192
"""How far a reader may fall behind before its request is dropped."""
MAX_STALL_SECONDS = 60.0
"""How long a stream's reader may take no bytes at all."""
MAX_SILENT_SECONDS = 3.0
"""How long a stream goes without a byte. Then it sends a comment or a ping."""
