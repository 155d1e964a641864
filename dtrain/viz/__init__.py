"""The dashboard: a Bokeh server that reads journals. Nothing here imports torch.

Each piece of a page's state has one writer:

    the journals  ->  summary, timeline  what each run did; runs/sources.py reads it, once for all pages
    the browser   ->  view               what the user chose, kept in the page's URL
    the server    ->  frame              what the page shows for that view, as named parts of HTML and chart data

page.py sends the parts that changed, one frame at a time, and assets/parts.js merges them into the document.
"""
