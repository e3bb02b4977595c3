"""
Fix the mistakes of a name tagger
=================================

A pretrained BERT tags people, places and organisations. It takes some firms for people
or places. Its last layer is patched so that a few such sentences come out right, while
every token of the protected sentences keeps its scores, also after saving and loading.

The sentences were made up for this example, and their tags are model-labelled. The
patch is the smallest that fixes them, and does not carry over to the similar sentences
that are tried at the end. To teach a name, give a fair sample of sentences, without
``must_fix``.

This needs ``transformers``, and downloads dslim/bert-base-NER from huggingface.co.
"""

from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer

from skboost.nn import boost_model

CHECKPOINT = "dslim/bert-base-NER"
tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
model = AutoModelForTokenClassification.from_pretrained(CHECKPOINT).eval()

PROTECTED = [
    "Maria flew from Lisbon to Oslo on Monday .",
    "The United Nations opened an office in Nairobi .",
    "Peter asked Anna about the French recipe .",
    "Siemens hired ten engineers in Munich .",
    "It rained in Dublin all week .",
    "Please send the invoice to Clara .",
]
# Each sentence has one name, and it is that of a firm.
REPORTED = {
    "We cancelled our subscription to Hazel .": "Hazel",
    "Jasper delivers on Sundays too .": "Jasper",
    "The parcel was shipped by Jasper .": "Jasper",
}
# Two firms, a person and a place.
UNSEEN = {
    "We renewed our subscription to Hazel .": "Hazel",
    "Jasper delivers within a day .": "Jasper",
    "My brother Oliver plays the cello .": "Oliver",
    "We spent the summer in Portugal .": "Portugal",
}


def encode(sentences):
    words = [sentence.split() for sentence in sentences]
    return tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")


def first_tokens(sentences):
    """Yield each word with the place of its first token."""
    batch = encode(sentences)
    for row, sentence in enumerate(sentences):
        for index, word in enumerate(sentence.split()):
            yield sentence, word, (row, batch.word_to_tokens(row, index).start)


@torch.no_grad()
def logits(tagger, sentences):
    return tagger(**encode(sentences)).logits


# %%
# Only a word's first token gets a label. The others, and the padding, get -100.

inputs = encode(REPORTED)
labels = torch.full_like(inputs["input_ids"], -100)
for sentence, word, place in first_tokens(REPORTED):
    tag = "B-ORG" if word == REPORTED[sentence] else "O"
    labels[place] = model.config.label2id[tag]

patched, booster = boost_model(
    model, (encode(PROTECTED), None), (inputs, labels), must_fix=True
)
with TemporaryDirectory() as folder:
    patched.save_pretrained(folder)
    served = AutoModelForTokenClassification.from_pretrained(folder).eval()

real = encode(PROTECTED)["attention_mask"].bool()
drift = (logits(served, PROTECTED) - logits(model, PROTECTED))[real].abs().max()
print(f"{real.sum()} protected tokens keep their {booster.preserve_}, to {drift:.0e}")

for title, names in (("Reported", REPORTED), ("Unseen", UNSEEN)):
    print(f"\n{title}: the name's tag before and after")
    tags = [logits(tagger, names).argmax(dim=-1) for tagger in (model, served)]
    for sentence, word, place in first_tokens(names):
        if word == names[sentence]:
            before, after = (model.config.id2label[each[place].item()] for each in tags)
            print(f"  {before:6} {after:6} {sentence}")
