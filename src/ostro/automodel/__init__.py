"""`model.implementation: transformers`. Nothing imports this package: `ostro.model.implementations` loads it."""
