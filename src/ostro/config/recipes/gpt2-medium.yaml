# GPT-2 medium as Stanford's CRFM trained it.
extends: gpt2-small
model: {preset: gpt2-medium}
optim: {lr: 1.5e-4}
