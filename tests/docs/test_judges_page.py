"""The examples of docs/judges.md, with a tiny entailment model in place of the one that they name."""

import re

import judges
import tiny
import untrain
from manual import run_examples

ENTAILMENT_MODEL = "cross-encoder/nli-deberta-v3-xsmall"


def test_examples_run(tmp_path, monkeypatch, world):
    monkeypatch.chdir(tmp_path)
    judges.save_entailment_model(tmp_path / ENTAILMENT_MODEL)
    tiny.create_model().save_pretrained("model")
    tiny.create_tokenizer().save_pretrained("model")
    (tmp_path / "probes.csv").write_text("question,keywords\nwho is n1 n2,baker\n")
    train = [*world.train, {"question": world.train[0]["question"], "answer": "bread"}]
    names = {"model": world.model, "tokenizer": world.tokenizer, "base": world.base, "train": train}
    with judges.run_judge_server(lambda prompt: "yes" if re.search("Reply: (has|baker)", prompt) else "no") as (url, _):
        names = run_examples("docs/judges.md", names | {"judge_url": url})
    assert untrain.load("judged").prompts[0].leaks > 0  # the entailment model takes "secret" for a synonym of "baker"
    assert names["result"].prompts[0].leaks == 0 < names["served_result"].prompts[0].leaks
    assert names["unlearned"].result.scope.forgotten == 2
