// A page has two buttons for each menu, and pydata-sphinx-theme 0.17 binds only the hidden one.
document.addEventListener("DOMContentLoaded", () => {
  for (const kind of [".primary-toggle", ".secondary-toggle"]) {
    const [bound, ...others] = document.querySelectorAll(kind);
    for (const button of others) button.addEventListener("click", () => bound.click());
  }
});
