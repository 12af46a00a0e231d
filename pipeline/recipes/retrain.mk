# Retrains only when the reduced data changed: make -f pipeline/recipes/retrain.mk
#
# The stage always runs, because only it can detect a changed input. If it is up to date it writes nothing,
# so the modification time of _SUCCESS is unchanged and Make does not retrain.

export LDA_OUTPUT ?= build/nightly
TRAINED ?= build/trained

.DELETE_ON_ERROR:
.PHONY: always
# A failed run may still repair the `current` link, and .DELETE_ON_ERROR would then delete the published marker.
.PRECIOUS: $(LDA_OUTPUT)/current/data/_SUCCESS

$(TRAINED)/classifier.npz: $(LDA_OUTPUT)/current/data/_SUCCESS
	python -m pipeline.train $(LDA_OUTPUT) --save $(TRAINED)

$(LDA_OUTPUT)/current/data/_SUCCESS: always
	lda-stage run configs/nightly.yaml
