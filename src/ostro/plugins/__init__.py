"""Users' own code: finding, hashing, trusting and loading it, and what it registers. Imports no torch."""
