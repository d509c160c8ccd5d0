"""Transcribe with Whisper. Give it a 16 kHz, 16-bit mono WAV file, or it hums."""

import sys
import wave

import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from magi_compiler import explain, magi_compile

NAME = "openai/whisper-tiny"
processor = WhisperProcessor.from_pretrained(NAME)
model = magi_compile(WhisperForConditionalGeneration.from_pretrained(NAME))

if len(sys.argv) > 1:
    with wave.open(sys.argv[1]) as file:
        if (file.getframerate(), file.getsampwidth(), file.getnchannels()) != (16000, 2, 1):
            sys.exit("Give a WAV file of 16 kHz, 16 bits and one channel.")
        sound = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16) / 2**15
else:
    sound = torch.sin(torch.arange(32000) * 0.1) * torch.linspace(0, 0.5, 32000)

features = processor(sound.numpy(), sampling_rate=16000, return_tensors="pt").input_features
result = model.generate(features, language="en", task="transcribe", min_new_tokens=6, max_new_tokens=24)
print(repr(processor.decode(result[0], skip_special_tokens=True)))
print(explain(model))
