# The VMRNet paper's QVHighlights recipe. Prepare the data with --fps 0.5.
backbone: openai/clip-vit-base-patch32
features: {crop: true, max_tokens: 32}
fps: 0.5
crop: 1024
epochs: 150
batch_size: 32
optimizer: {name: adam, lr: 1e-3, weight_decay: 1e-4, decay_all: true, clip: 0, schedule: constant}
model: {head: centre, dropout: 0.1, text_dropout: 0.3, context: 1024, nms_iou: 1.0}
loss: {score: 1.0, extent: 0.1, offset: 1.0, saliency: 3.0}
