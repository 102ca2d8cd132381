"""From a recipe as written to a resolved one and its run folder."""
