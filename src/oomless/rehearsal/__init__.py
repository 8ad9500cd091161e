"""The parent's side of a rehearsal: launch the script, follow its events, and judge them. Never imports torch."""
