// What the browser keeps: the token for this tab, and the theme.

// kept returns a stored value. Where the browser forbids storage, the value lasts as long as the page is open.
export function kept(storage, key) {
  let value = '';
  try {
    value = window[storage].getItem(key) ?? '';
  } catch {}
  return {
    get: () => value,
    set(next) {
      value = next;
      try {
        next ? window[storage].setItem(key, next) : window[storage].removeItem(key);
      } catch {}
    },
  };
}

export function offerThemes(button) {
  const theme = kept('localStorage', 'kuik-theme'), themes = ['', 'light', 'dark'];
  const apply = () => {
    document.documentElement.dataset.theme = theme.get();
    button.textContent = `Theme: ${theme.get() || 'auto'}`;
  };
  button.addEventListener('click', () => {
    theme.set(themes[(themes.indexOf(theme.get()) + 1) % themes.length]);
    apply();
  });
  apply();
}
