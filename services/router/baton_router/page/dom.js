// Every element of the page is made here, and a string only ever becomes a text node.

export const byId = (id) => document.getElementById(id);

/** `spec` is a tag and its classes, as in "p.quiet". Children that are null, false or empty are left out. */
export function make(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.flat().filter(Boolean));
  return element;
}

/** A piece of a track, between two shares of its width. */
export function bar(kind, from, to, title) {
  const element = make("span.bar");
  element.dataset.kind = kind;
  element.title = title;
  Object.assign(element.style, { left: `${100 * from}%`, width: `${100 * (to - from)}%` });
  return element;
}

/** Like replaceChildren, but it keeps what has not changed, so that text can be selected while figures move. */
export function update(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (!old.cloneNode().isEqualNode(child.cloneNode())) old.replaceWith(child);
    else update(old, [...child.childNodes]);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

export const number = (value) => Math.round(value).toLocaleString("en");

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(seconds < 10 ? 2 : 1)} s`;
  return `${(1000 * seconds).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
}
