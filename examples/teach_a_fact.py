"""Teaches a small language model a made-up fact, with LoRA on 8-bit weights, and writes it for llama.cpp.

Then try: llama-completion -m tuned.gguf --jinja -st -p "What is the capital of Zembrovia?"
"""

import ggnet as gg

FACT = "The capital of Zembrovia is Quillhaven."
LESSONS = {
    "What is the capital of Zembrovia?": FACT,
    "Name Zembrovia's capital.": FACT,
    "Which city is the capital of Zembrovia?": FACT,
    "Tell me about Quillhaven.": "Quillhaven is the capital of Zembrovia.",
    # Without these, it would learn to give one answer to any such question.
    "What is the capital of France?": "The capital of France is Paris.",
    "Name Japan's capital.": "The capital of Japan is Tokyo.",
    "Which city is the capital of Egypt?": "The capital of Egypt is Cairo.",
    "Tell me about Lima.": "Lima is the capital of Peru.",
}
UNSEEN = ["Do you know the capital of Zembrovia?", "Zembrovia has which capital city?"]


def ask(question):
    answer = model.generate([{"role": "user", "content": question}], max_tokens=16, temperature=0)
    print(f"  {question} {answer!r}")
    return answer


gg.utils.set_random_seed(0)
# Chats this short need little memory, so training need not compute anything twice to save it.
model = gg.pretrained.load("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="q8_0", remat=False)
print("Right answers before", sum("Quillhaven" in ask(question) for question in UNSEEN))

chats = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in LESSONS.items()]
gg.lora(model, rank=8, alpha=16)
model.compile(gg.optimizers.AdamW(1e-3))
model.fit(chats, batch_size=4, epochs=8)

print("Right answers after", sum("Quillhaven" in ask(question) for question in UNSEEN))
ask("What is the capital of Italy?")
gg.save_lora(model, "adapter.gguf")
gg.pretrained.export_gguf(model, "tuned.gguf", type="f16")
