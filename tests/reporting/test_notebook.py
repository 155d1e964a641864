"""Progress in a notebook's cell."""

import nbclient
import nbformat
from support.repository import ROOT


def test_a_notebook_shows_progress_and_curves_in_the_cell_and_can_sweep():
    cells = [
        f"import sys; sys.path.append('{ROOT}/tests')\n"
        "import dtrain as dt\nfrom support.estimators import Plain\nclass App(Plain): pass",
        "dt.train(App, model_dir='run')",
        "dt.sweep(App, {'lr_initial': [0.01, 0.1]}, jobs=2)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    client, drawn = nbclient.NotebookClient(notebook, kernel_name="python3"), []
    process = client.process_message

    def note(message, *rest):
        if message["msg_type"].endswith("display_data"):
            drawn.append(message["content"]["data"]["text/html"])
        return process(message, *rest)

    client.process_message = note
    client.execute()
    trained, swept = ({o.output_type: o.get("data") for o in cell.outputs} for cell in notebook.cells[1:])
    assert 'value="1" max="18"' in drawn[0] and 'value="18" max="18"' in drawn[-1]
    assert trained["display_data"]["text/html"] == drawn[-1] and drawn[-1].count("<polyline") == 4
    result = trained["execute_result"]["text/plain"]
    assert result.startswith("<Result: finished at step 18 (max_ep), best loss") and len(result) < 100
    assert "display_data" not in swept and swept["execute_result"]["text/plain"].count("finished") == 2
