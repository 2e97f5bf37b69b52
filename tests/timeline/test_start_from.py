"""A site that starts from another's pack can condition on a code of its own."""

from pathlib import Path

import torch

import synthehr
from synthehr import Training
from synthehr.cohort.hospital import DIABETES
from synthehr.cohort.read import CODE
from synthehr.generate.checkpoint import load_checkpoint
from synthehr.timeline.encode import encode
from synthehr.timeline.tokenizer import load_tokenizer

PACK = Path(__file__).parents[1] / "stored/format-1/pack"


def test_a_model_started_from_a_pack_gains_a_condition_that_the_pack_did_not_have(tmp_path):
    packs_conditions = load_tokenizer(PACK / "tokenizer.json").conditions
    assert DIABETES not in packs_conditions
    synthehr.write_hospital(tmp_path / "site", 200, seed=2)
    training = Training(data=tmp_path / "site", start_from=PACK, condition_on=[DIABETES], train_minutes=1e-6)
    synthehr.train_generator(tmp_path / "run", training, device="cpu")

    checkpoint = load_checkpoint(tmp_path / "run/private/model", torch.device("cpu"))
    tokenizer = checkpoint.tokenizer
    assert set(tokenizer.conditions) == {DIABETES, *packs_conditions}

    # The header marks exactly the patients who have one of the vocabulary's codes for diabetes.
    events = synthehr.open_cohort(tmp_path / "site").frame().filter(CODE.is_in(list(tokenizer.codes)))
    diabetic = set(events.filter(CODE.str.starts_with(DIABETES))["subject_id"])
    timelines = encode(events, tokenizer)
    marked = timelines.owners[timelines.steps["code"] == tokenizer.index["has", DIABETES]]
    assert diabetic and set(timelines.records["id"][marked]) == diabetic

    # The model's grammar holds a sampled timeline to what its header says.
    vocab = checkpoint.model.vocab
    assert vocab.sets[tokenizer.index["has", DIABETES]] & vocab.end_banned_by
    assert (vocab.sets[tokenizer.index["lacks", DIABETES]] & vocab.banned_by[tokenizer.codes_meeting(DIABETES)]).all()
