"""A result's page in a notebook's cell."""

from html import escape

from quantscope.report.page.render import render_page
from quantscope.report.result import SavedResult


def cell_html(result: SavedResult) -> str:
    """In a sandboxed frame, so that neither the page's styles nor its scripts reach the notebook."""
    # Or a link such as #layers would load the notebook's own address into the frame.
    page = render_page(result).replace("<head>", '<head><base href="about:srcdoc">', 1)
    frame = (
        '<iframe title="quantscope report" sandbox="allow-scripts allow-modals" allow="clipboard-write" '
        f'style="width: 100%; height: 100%; border: 0" srcdoc="{escape(page)}"></iframe>'
    )
    return f'<div style="height: 720px; resize: vertical; overflow: hidden; padding-bottom: 12px">{frame}</div>'
