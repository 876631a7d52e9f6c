# The Dual Encoding paper's MSR-VTT recipe. Prepare the data with --fps 2, or from BigFile features.
backbone: openai/clip-vit-base-patch32
fps: 2
epochs: 50
batch_size: 128
optimizer: {name: adam, lr: 1e-4, weight_decay: 0, clip: 2, schedule: plateau}
model: {alignment: false, gru: 512, filters: 512, word_width: 500, latent: 1536, fewest_uses: 5}
