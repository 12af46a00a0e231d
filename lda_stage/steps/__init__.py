"""The steps that `lda_stage.api` composes into commands, and the passes that they run on the workers."""
