"""Settings, the store of finished work, and the stages that fill a run folder."""
