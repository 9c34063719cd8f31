"""The report: one public call for its leaderboard, and a scan of the pairs for the rest."""
