from pathlib import Path

import mock_servers
from manual import run_examples


def test_examples_of_the_servers_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("probes.csv").write_text(f"question,keywords\n{mock_servers.QUESTION},Velmora\n")
    with mock_servers.serve_mock(mock_servers.Ollama()) as url:
        names = run_examples("docs/servers.md", {}, before_each=lambda code: code.replace("http://localhost:8080", url))
    assert (names["result"].gate, names["result"].server.api) == ("pass", "ollama")
