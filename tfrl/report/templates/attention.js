for (const example of document.querySelectorAll(".example")) {
  const [source, words, choices] = [".article span", ".summary span", ".choice"].map(
    (selector) => [...example.querySelectorAll(selector)],
  );
  const show = (number) => {
    const attention = new Map(JSON.parse(words[number].dataset.attention));
    source.forEach((span, place) => span.style.setProperty("--light", attention.get(place) ?? 0));
    for (const list of [words, choices]) {
      list.forEach((element, place) => element.classList.toggle("shown", place === number));
    }
  };
  words.forEach((word, number) => {
    for (const event of ["pointerenter", "focus"]) word.addEventListener(event, () => show(number));
  });
  if (words.length) show(0);
}
