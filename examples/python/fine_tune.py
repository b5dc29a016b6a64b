"""Fine-tunes a Hugging Face classifier through `wrap`, with PyTorch's optimizer. It needs `transformers`."""

import argparse

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from nilgrad.torch import wrap

# Sentences made up for the example, and model-labelled: 0 is about the weather, and 1 about food.
TRAIN = {
    "Heavy rain is due by the evening.": 0,
    "A cold wind blew in from the north.": 0,
    "The sky stayed clear and bright all day.": 0,
    "Fog covered the valley until noon.": 0,
    "The soup needs a little more salt.": 1,
    "She baked two loaves of rye bread.": 1,
    "These noodles taste of garlic and ginger.": 1,
    "We had roast potatoes for dinner.": 1,
}
TEST = {"Snow will fall in the hills tonight.": 0, "He fried an egg with onions.": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name on the hub, or a folder"
    )
    parser.add_argument("--device", default="auto")
    parser.add_argument("--out", metavar="FOLDER", help="where to save the tuned model")
    args = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=2)
    fast = wrap(model, device=args.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    batch = tokenizer(list(TRAIN), padding=True, return_tensors="pt")
    for step in range(1, 16):
        optimizer.zero_grad()
        loss = fast(**batch, labels=torch.tensor(list(TRAIN.values()))).loss
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}")

    with torch.no_grad():
        logits = fast.eval()(**tokenizer(list(TEST), padding=True, return_tensors="pt")).logits
    right = logits.argmax(1) == torch.tensor(list(TEST.values()))
    print(f"{right.sum()} of {len(TEST)} new sentences are right")
    if args.out:
        model.save_pretrained(args.out)


if __name__ == "__main__":
    main()
