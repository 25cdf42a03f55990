"""LoRA against PyTorch with peft, and generation against llama.cpp, on SmolLM2-135M from the hub.

As a program, it takes a few steps in a fresh process and prints its peak memory: python -m benchmarks.pretrained NAME N
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.report import peak_kilobytes, race, row, table, timed, verdict

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDS = np.random.default_rng(0).integers(0, 49152, (4, 128))
PEER = "PyTorch with peft, float32"
#: The arguments of `load`, and the goals for speed and memory.
OURS = {
    "q4_0, recomputing": ({"quantize": "q4_0"}, 1, 1 / 3),
    "q4_0": ({"quantize": "q4_0", "remat": False}, None, None),
    "float32, recomputing": ({}, None, None),
    "float32": ({"remat": False}, 1.4, None),
}


def stepper(name, threads, backend="cpu"):
    """Rank 8 on all seven matrices of each block, under AdamW."""
    if name != PEER:
        import ggnet as gg

        gg.configure(threads=threads)
        (model := gg.lora(gg.pretrained.load(MODEL, backend=backend, **OURS[name][0]), 8, 16)).compile("adamw")
        return lambda: model.train_on_batch(IDS)
    import peft
    import torch
    import transformers

    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    transformers.logging.disable_progress_bar()
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")).train()
    optimizer, ids = (
        torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], fused=True),
        torch.tensor(IDS),
    )

    def step():
        # As ggnet does, it leaves out the last position, which has no target.
        targets = ids[:, 1:].contiguous()
        model(ids[:, :-1], labels=targets, shift_labels=targets, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def judged(value, goal, at_most=False):
    return verdict(value, round(goal, 2), at_most) if goal else (f"{value:.2f}", "")


def lora(options):
    table("LoRA step, 4 x 128 tokens", "seconds", "speed-up", "goal", "peak MB", "of PyTorch's", "goal")
    command = [sys.executable, "-m", "benchmarks.pretrained"]
    peaks = {
        name: int(subprocess.check_output([*command, name, str(options.threads)])) / 1000 for name in (PEER, *OURS)
    }
    seconds = race({name: stepper(name, options.threads, options.backend) for name in peaks}, 2 * options.rounds)
    for name, peak in peaks.items():
        _, speed, memory = OURS.get(name, (None,) * 3)
        row(
            name,
            seconds[name],
            *judged(seconds[PEER] / seconds[name], speed),
            round(peak),
            *judged(peak / peaks[PEER], memory, True),
        )


def generate(options):
    import ggnet as gg
    from ggnet.networks.preprocessor import preprocessor_of

    if not (programs := Path(options.llama_cpp)).exists():
        return print(f"\nThere is no llama.cpp in {programs}. Run `make llama-cpp`, or pass --llama-cpp.")
    gg.configure(threads=options.threads)
    table("128 tokens from a file of llama-quantize", "ggnet tokens/s", "llama-bench tokens/s", "ratio", "goal")
    with tempfile.TemporaryDirectory() as folder:
        gg.pretrained.export_gguf(gg.pretrained.load(MODEL), whole := f"{folder}/f16.gguf")
        for kind in ("Q4_0", "Q4_K_M", "Q8_0"):
            subprocess.run(
                [programs / "llama-quantize", whole, path := f"{folder}/{kind}.gguf", kind],
                check=True,
                capture_output=True,
            )
            model, speeds = gg.pretrained.load(path, backend=options.backend), []
            command = [programs / "llama-bench", "-m", path, *f"-t {options.threads} -p 0 -n 128 -r 1 -o json".split()]
            # As in llama-bench, it starts from one token and ignores the end of the text.
            prompt, preprocessor_of(model).stops = [5], ()
            assert len(model.generate(prompt, 128, temperature=0)) == 128
            for _ in range(2 * options.rounds):
                ours = 128 / timed(lambda model=model, prompt=prompt: model.generate(prompt, 128, temperature=0))
                speeds.append(
                    (ours, json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["avg_ts"])
                )
            ours, theirs = map(statistics.median, zip(*speeds, strict=True))
            row(kind, ours, theirs, *verdict(ours / theirs, 0.8))


if __name__ == "__main__":
    step = stepper(sys.argv[1], int(sys.argv[2]))
    for _ in range(3):
        step()
    print(peak_kilobytes())
