"""How many replicas a load needs, with and without speculation. Nothing here runs a model."""
