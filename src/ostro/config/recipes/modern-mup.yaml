# The modern recipe under muP, which carries the settings of size 2 to any other: `ostro train modern-mup size=16`.
extends: modern
model: {base_width: 128}
