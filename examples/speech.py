"""Whisper, with its encoder and its decoder under two tags. Give it a 16 kHz, 16-bit mono WAV file, or it hums."""

import copy
import sys
import wave

import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from magi_compiler import explain, magi_compile

NAME = "openai/whisper-base"
processor, eager = WhisperProcessor.from_pretrained(NAME), WhisperForConditionalGeneration.from_pretrained(NAME)
model = copy.deepcopy(eager)
encoder = magi_compile(model.model.encoder, model_tag="whisper/encoder")
decoder = magi_compile(model.model.decoder, model_tag="whisper/decoder", dynamic_arg_dims={"input_ids": 1})

if len(sys.argv) > 1:
    with wave.open(sys.argv[1]) as file:
        if (file.getframerate(), file.getsampwidth(), file.getnchannels()) != (16000, 2, 1):
            sys.exit("Give a WAV file of 16 kHz, 16 bits and one channel.")
        sound = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16) / 2**15
else:
    sound = torch.sin(torch.arange(32000) * 0.1) * torch.linspace(0, 0.5, 32000)

features = processor(sound.numpy(), sampling_rate=16000, return_tensors="pt").input_features
options = {"language": "en", "task": "transcribe", "min_new_tokens": 6, "max_new_tokens": 24}
tokens = model.generate(features, **options)
assert torch.equal(tokens, eager.generate(features, **options))
print(repr(processor.decode(tokens[0], skip_special_tokens=True)))
print(explain(encoder), explain(decoder), sep="\n")
