"""The names of other engines and APIs: the fields of their requests and rows, and the arguments and flags of vLLM."""
