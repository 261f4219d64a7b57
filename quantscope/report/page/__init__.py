"""`report.html`: one file with no outside parts. The verdict is plain HTML; a script draws charts and layers."""
