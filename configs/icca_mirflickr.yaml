# The ICCA paper's MIRFlickr-25K recipe. The paper gives no number of epochs.
# It builds label vectors from GloVe: add --label_vectors FILE where the labels have names.
backbone: openai/clip-vit-base-patch32
features: {crop: true, max_tokens: 32}
epochs: 100
batch_size: 100
optimizer: {name: adam, lr: 1e-5, weight_decay: 0, clip: 0, schedule: constant}
model: {width: 1024, gcn_width: 512, student_hidden: 0, input_dropout: 0, standardise: false, pair_share: 0, label_share: 0}
loss: {con: 0.5}
