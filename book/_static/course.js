// A page has two buttons for each menu, and pydata-sphinx-theme 0.17 binds only the hidden one.
document.addEventListener("DOMContentLoaded", () => {
  for (const kind of [".primary-toggle", ".secondary-toggle"]) {
    const [bound, ...others] = document.querySelectorAll(kind);
    for (const button of others) button.addEventListener("click", () => bound.click());
  }
});

// A table that is wider than its page says so, since a phone shows no scroll bar.
document.addEventListener("DOMContentLoaded", () => {
  const watcher = new ResizeObserver(entries => {
    for (const { target } of entries) {
      target.previousElementSibling.hidden = target.scrollWidth <= target.clientWidth + 1;
    }
  });
  for (const box of document.querySelectorAll(".cfx-table, .pst-scrollable-table-container")) {
    const sign = Object.assign(document.createElement("p"), { className: "cfx-more", hidden: true });
    sign.textContent = "Scroll for more columns →";
    box.before(sign);
    watcher.observe(box);
  }
});

// A tap on a figure opens it at full size, where its labels can be read.
document.addEventListener("DOMContentLoaded", () => {
  const dialog = Object.assign(document.createElement("dialog"), { className: "cfx-zoom" });
  dialog.addEventListener("click", () => dialog.close());
  document.body.append(dialog);
  for (const image of document.querySelectorAll(".bd-article img")) {
    if (image.closest(".cfx-slider, .cfx-player")) continue;
    const open = () => {
      dialog.replaceChildren(Object.assign(new Image(), { src: image.src, alt: image.alt }));
      dialog.showModal();
    };
    Object.assign(image, { tabIndex: 0, onclick: open, onkeyup: e => e.key == "Enter" && open() });
  }
});
