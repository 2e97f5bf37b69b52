"""Train a run's generator. Each module calls only those listed after it.

ensure_model            decides whether to train, resume or retrain, and by which of the next two
dp/                     a run's training under differential privacy
standard_training       a run's training without it: tokenize, encode, fit, save
save_model, corpora     write the finished model and the encoded splits into the run
train_and_calibrate     fits a generator to corpora, with no run: next-event training, then calibration
calibration             samples in rounds and adjusts biases, using `corrections` and `moments`
model_size, warm_start  give the model that a training starts from
early_stopping          limits the epochs and the memorisation
next_event              maximum-likelihood training on token arrays
"""
