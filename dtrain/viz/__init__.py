"""The dashboard: a Bokeh server that reads journals. Nothing here imports torch.

Each piece of a page's state has one writer:

    the journals   -> sources -> summary, history    what the runs did, shared by all pages
    the browser    -> view                           what the user chose, kept in the address
    both           -> frame                          what the page shows, as named parts of HTML and chart data

`page` sends the parts that changed, one frame at a time, and assets/page.js merges them into the document.
"""
