extends: llama-tiny
