"""Train a run's generator. Each module calls only those listed after it.

ensure_model            decides whether to train, resume or retrain, and by which of the next two
dp/                     a run's training under differential privacy
standard_training       a run's training without it: tokenize, encode, fit, save
attack_losses           scores patients under the finished model, when its first audit asks
save_model, corpora     write the finished model and the encoded splits into the run
train_and_calibrate     fits a generator to corpora, with no run: next-event training, then calibration
calibration             samples in rounds and adjusts biases, using `corrections` and `moments`
initial_model           gives the model that a training starts from, using `warm_start`; `model_size` gives its shape
early_stopping          limits the epochs and the memorisation
time_cap                applies --train-minutes
next_event              maximum-likelihood training on token arrays
"""
