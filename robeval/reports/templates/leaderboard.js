const all = (selector, root = document) => [...root.querySelectorAll(selector)];

document.querySelector("input").addEventListener("input", ({ target }) => {
  const words = target.value.toLowerCase().split(/\s+/);
  for (const board of all(".board")) {
    const heading = board.querySelector("h2").textContent;
    const rows = all("tbody tr", board);
    for (const row of rows) {
      const text = `${heading} ${row.textContent}`.toLowerCase();
      row.hidden = !words.every((word) => text.includes(word));
    }
    board.hidden = rows.every((row) => row.hidden);
  }
  document.getElementById("nothing").hidden = all(".board").some((board) => !board.hidden);
});

for (const button of all("thead button")) {
  button.addEventListener("click", () => {
    const header = button.parentElement;
    const body = header.closest("table").tBodies[0];
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of header.parentElement.cells) other.ariaSort = null;
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    const order = (a, b) =>
      "value" in a.dataset
        ? a.dataset.value - b.dataset.value
        : a.textContent.localeCompare(b.textContent);
    const column = header.cellIndex;
    body.append(...[...body.rows].sort((a, b) => sign * order(a.cells[column], b.cells[column])));
  });
}
